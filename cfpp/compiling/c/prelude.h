/* What every generated loop may use. The other headers follow this one, in one file. */
typedef __INT64_TYPE__ int64_t;
typedef __UINT64_TYPE__ uint64_t;

#if defined(__gnu_linux__) && defined(__x86_64__) && !defined(__clang__)
#include <features.h>
#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 35
#define HAS_VECTOR_MATH 1
#endif
#endif

#ifdef HAS_VECTOR_MATH
#define __FAST_MATH__ 1 /* so that glibc offers its vector functions; the arithmetic stays exact */
#include <math.h>
#else /* a machine with no compiler of its own has no headers either */
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")
typedef double OfOne(double), OfTwo(double, double);
OfOne fabs, sqrt, floor, ceil, trunc, rint, exp2, log2, log10, erf, erfc;
OfOne sin, cos, tan, asin, acos, atan, sinh, cosh, asinh;
OfTwo copysign, nextafter, pow, atan2;
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#ifdef WITHOUT_STARTUP_CODE
int DllMainCRTStartup(void) { return 1; }
#endif
#else
#define EXPORTED
#endif
/* A loop is vectorised only if the functions in it are inlined and have no branch. */
#define INLINE static inline __attribute__((always_inline))
/* Vectorising one of these would run all of its branches for every element. */
#define BRANCHING static __attribute__((noinline, unused))
#define PI 3.14159265358979323846
#define LOG_2 0.69314718055994530942
#define LOG_ROOT_2_PI 0.91893853320467274178

INLINE double larger(double a, double b) { return (a > b) | (a != a) ? a : b; }
INLINE double smaller(double a, double b) { return (a < b) | (a != a) ? a : b; }
INLINE double sign(double x) { return (x > 0 ? 1. : 0.) - (x < 0 ? 1. : 0.); }
INLINE double finite_or_0(double x) { return fabs(x) < INFINITY ? x : 0.; }
