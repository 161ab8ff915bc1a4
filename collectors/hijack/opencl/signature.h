/* Turns a list such as (int, a)(char *, b) into parameters or arguments, so that each is written once. */
#pragma once

#define PARAMETERS(list) AFTER_FIRST(CLOSE(PARAMETER_ODD list))
#define ARGUMENTS(list) AFTER_FIRST(CLOSE(ARGUMENT_ODD list))

/* A macro cannot expand to itself, so two take turns along the list. CLOSE removes the one left over. */
#define PARAMETER_ODD(type, name) , type name PARAMETER_EVEN
#define PARAMETER_EVEN(type, name) , type name PARAMETER_ODD
#define PARAMETER_ODD_CLOSED
#define PARAMETER_EVEN_CLOSED
#define ARGUMENT_ODD(type, name) , name ARGUMENT_EVEN
#define ARGUMENT_EVEN(type, name) , name ARGUMENT_ODD
#define ARGUMENT_ODD_CLOSED
#define ARGUMENT_EVEN_CLOSED

#define CLOSE(...) CLOSE_EXPANDED(__VA_ARGS__)
#define CLOSE_EXPANDED(...) __VA_ARGS__##_CLOSED
#define AFTER_FIRST(...) AFTER_FIRST_EXPANDED(__VA_ARGS__)
#define AFTER_FIRST_EXPANDED(first, ...) __VA_ARGS__
