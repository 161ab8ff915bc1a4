/* Operators that work out each element from the same element of their inputs, which are broadcast. */
#include <math.h>
#include <string.h>

#include "operator.h"

static const char *apply(const struct plan *plan) {
    Tensor out = plan->out[0];
    for (int64_t i = 0; i < out->count; i++) {
        double x[MOST_INPUTS];
        for (int k = 0; k < MOST_INPUTS && plan->in[k]; k++) x[k] = get_broadcast(plan->in[k], out, i);
        put(out, i, plan->formula(x, plan->number));
    }
    return NULL;
}

/* `result` is an expression in x, the inputs' elements, and n, the numbers. The rest initialises the plan. */
#define ELEMENTWISE(Name, parameters, result, ...)                            \
    static double Name(const double *x, const double *n) { return result; } \
    OPERATOR(Name, parameters, apply, __VA_ARGS__, .formula = Name)

/* With a second form, which writes to its first input. */
#define ALSO_IN_PLACE(Name, parameters, result, ...)                                    \
    ELEMENTWISE(Name, (SPREAD parameters, Tensor out), result, __VA_ARGS__, .out = {out}) \
    OPERATOR(Inplace##Name, parameters, apply, __VA_ARGS__, .out = {a}, .formula = Name)

#define UNARY(Name, result) ALSO_IN_PLACE(Name, (Tensor a), result, .in = {a})
#define BINARY(Name, result) ALSO_IN_PLACE(Name, (Tensor a, Tensor b), result, .in = {a, b})
#define WITH_SCALAR(Name, result) ALSO_IN_PLACE(Name, (Tensor a, Scalar s), result, .in = {a}, .number = {s->value})
#define GRADIENT(Name, result) ELEMENTWISE(Name, (Tensor a, Tensor b, Tensor out), result, .in = {a, b}, .out = {out})

/* ---- Arithmetic ---- */

#define SCALED_SUM(Name, sign)                                                                                   \
    ALSO_IN_PLACE(Name, (Tensor a, Tensor b, Scalar s), x[0] sign n[0] * x[1], .in = {a, b}, .number = {s->value}) \
    ALSO_IN_PLACE(Name##s, (Tensor a, Scalar b, Scalar s), x[0] sign n[0], .in = {a}, .number = {b->value * s->value})

SCALED_SUM(Add, +)
SCALED_SUM(Sub, -)
ELEMENTWISE(Rsubs, (Tensor a, Scalar b, Scalar s, Tensor out), n[0] - n[1] * x[0], .in = {a}, .out = {out},
            .number = {b->value, s->value})
BINARY(Mul, x[0] * x[1])
BINARY(Div, x[0] / x[1])
WITH_SCALAR(Muls, x[0] * n[0])
WITH_SCALAR(Divs, x[0] / n[0])
WITH_SCALAR(PowTensorScalar, pow(x[0], n[0]))
ALSO_IN_PLACE(Addcmul, (Tensor a, Tensor b, Tensor c, Scalar s), x[0] + n[0] * x[1] * x[2], .in = {a, b, c},
              .number = {s->value})
ALSO_IN_PLACE(Addcdiv, (Tensor a, Tensor b, Tensor c, Scalar s), x[0] + n[0] * x[1] / x[2], .in = {a, b, c},
              .number = {s->value})
ALSO_IN_PLACE(Lerps, (Tensor a, Tensor b, Scalar s), x[0] + n[0] * (x[1] - x[0]), .in = {a, b}, .number = {s->value})
UNARY(Neg, -x[0])
UNARY(Reciprocal, 1 / x[0])
UNARY(Sqrt, sqrt(x[0]))
UNARY(Rsqrt, 1 / sqrt(x[0]))
UNARY(Exp, exp(x[0]))
UNARY(Log, log(x[0]))
ELEMENTWISE(Abs, (Tensor a, Tensor out), fabs(x[0]), .in = {a}, .out = {out})

#define COMPARISON(Name, relation)           \
    BINARY(Name##Tensor, x[0] relation x[1]) \
    WITH_SCALAR(Name##Scalar, x[0] relation n[0])

COMPARISON(Eq, ==)
COMPARISON(Ne, !=)
COMPARISON(Lt, <)
COMPARISON(Gt, >)

/* ---- The same over lists, for optimizers. ---- */

#define FOREACH(Name, Formula, lists, ...)                                                                   \
    OPERATOR(Foreach##Name, (SPREAD lists, Scalar s, List out), apply, .in_lists = {__VA_ARGS__}, .out_list = out,     \
             .number = {s->value}, .formula = Formula)

FOREACH(AddScalarV2, Adds, (List a), a)
FOREACH(SubScalarV2, Subs, (List a), a)
FOREACH(MulScalarV2, Muls, (List a), a)
FOREACH(DivScalarV2, Divs, (List a), a)
FOREACH(AddListV2, Add, (List a, List b), a, b)
FOREACH(SubListV2, Sub, (List a, List b), a, b)
FOREACH(AddcmulScalarV2, Addcmul, (List a, List b, List c), a, b, c)
FOREACH(AddcdivScalarV2, Addcdiv, (List a, List b, List c), a, b, c)
FOREACH(LerpScalar, Lerps, (List a, List b), a, b)
OPERATOR(ForeachSqrt, (List a, List out), apply, .in_lists = {a}, .out_list = out, .formula = Sqrt)
OPERATOR(ForeachDivScalarList, (List a, const aclScalarList *s, List out), apply, .in_lists = {a}, .out_list = out,
         .number_list = s, .formula = Divs)

/* ---- Activations. A gradient's first input is that of the output. ---- */

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double normal_below(double x) { return erfc(-x * M_SQRT1_2) / 2; }
static double normal_density(double x) { return exp(-x * x / 2) / sqrt(2 * M_PI); }

UNARY(Relu, x[0] < 0 ? 0 : x[0])
ELEMENTWISE(ThresholdBackward, (Tensor a, Tensor b, Scalar s, Tensor out), x[1] <= n[0] ? 0 : x[0], .in = {a, b},
            .out = {out}, .number = {s->value})
UNARY(Tanh, tanh(x[0]))
GRADIENT(TanhBackward, x[0] * (1 - x[1] * x[1]))
UNARY(Sigmoid, sigmoid(x[0]))
GRADIENT(SigmoidBackward, x[0] * x[1] * (1 - x[1]))
ELEMENTWISE(Silu, (Tensor a, Tensor out), x[0] * sigmoid(x[0]), .in = {a}, .out = {out})
GRADIENT(SiluBackward, x[0] * sigmoid(x[1]) * (1 + x[1] * sigmoid(-x[1])))
ELEMENTWISE(Gelu, (Tensor a, Tensor out), x[0] * normal_below(x[0]), .in = {a}, .out = {out})
GRADIENT(GeluBackward, x[0] * (normal_below(x[1]) + x[1] * normal_density(x[1])))

/* The 950 family's GELU, which may be approximated through tanh. */
static double gelu_tanh(double x) { return tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)); }
static double gelu_tanh_slope(double x) { return (1 - pow(gelu_tanh(x), 2)) * sqrt(2 / M_PI) * (1 + 0.134145 * x * x); }

ELEMENTWISE(GeluV2, (Tensor a, int64_t by_tanh, Tensor out), n[0] ? x[0] * (1 + gelu_tanh(x[0])) / 2 : Gelu(x, n),
            .in = {a}, .out = {out}, .number = {by_tanh})
ELEMENTWISE(GeluBackwardV2, (Tensor a, Tensor b, const char *approximation, Tensor out),
            n[0] ? x[0] * (1 + gelu_tanh(x[1]) + x[1] * gelu_tanh_slope(x[1])) / 2 : GeluBackward(x, n), .in = {a, b},
            .out = {out}, .number = {strcmp(approximation, "tanh") == 0})

/* ---- Fills and copies ---- */

ELEMENTWISE(InplaceZero, (Tensor out), 0, .out = {out})
ELEMENTWISE(InplaceOne, (Tensor out), 1, .out = {out})
ELEMENTWISE(InplaceFillScalar, (Tensor out, Scalar s), n[0], .out = {out}, .number = {s->value})

/* Bytes where it can, since a double does not hold every integer. */
static const char *copy(const struct plan *plan) {
    Tensor from = plan->in[0], to = plan->out[0];
    for (int64_t i = 0; i < to->count; i++) {
        if (from->dtype != to->dtype) put(to, i, get_broadcast(from, to, i));
        else memmove(address_of(to, i), broadcast_address(from, to, i), (size_t)element_bytes(to->dtype));
    }
    return NULL;
}

OPERATOR(InplaceCopy, (Tensor out, Tensor a), copy, .in = {a}, .out = {out})
OPERATOR(InplaceFillTensor, (Tensor out, Tensor a), copy, .in = {a}, .out = {out})
OPERATOR(Cast, (Tensor a, int dtype, Tensor out), copy, .in = {a}, .out = {out})
