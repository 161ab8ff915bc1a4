/* Around the declarations of a header: they have C linkage, and the libraries export them. */
#pragma once

#ifdef __cplusplus
#define OPTAP_BEGIN_API extern "C" { _Pragma("GCC visibility push(default)")
#define OPTAP_END_API _Pragma("GCC visibility pop") }
#else
#define OPTAP_BEGIN_API _Pragma("GCC visibility push(default)")
#define OPTAP_END_API _Pragma("GCC visibility pop")
#endif
