/* Normal scores, as in `noise.special`. */

/* The normal quantile, by Wichura's (1988) algorithm AS 241, without branches. */
static const double WICHURA[6][8] = {
    {2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987, 13731.69376550946,
     1971.5909503065513, 133.14166789178438, 3.3871328727963665},
    {5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0},
    {0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835},
    {1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0},
    {2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103},
    {2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0}};

INLINE double septic(const double *c, double x) {
  double high = ((c[0] * x + c[1]) * x + c[2]) * x + c[3];
  return (((high * x + c[4]) * x + c[5]) * x + c[6]) * x + c[7];
}

INLINE double ndtri(double p) {
  double q = p - .5, r = sqrt(-log(q < 0 ? p : 1 - p)), c = .180625 - q * q;
  double a = q * septic(WICHURA[0], c), b = septic(WICHURA[1], c);
  double near = septic(WICHURA[2], r - 1.6), near_under = septic(WICHURA[3], r - 1.6);
  double far = septic(WICHURA[4], r - 5), far_under = septic(WICHURA[5], r - 5);
  double over = copysign(r <= 5 ? near : far, q), under = r <= 5 ? near_under : far_under;
  double z = (fabs(q) <= .425 ? a : over) / (fabs(q) <= .425 ? b : under);
  return r == INFINITY ? q * r : z;
}


INLINE double log_normal_density(double z) { return -.5 * z * z - LOG_ROOT_2_PI; }

/* The slope of a score `z`, from the log density of the value that it is the score of. */
INLINE double score_slope(double z, double log_density) {
  return exp(log_density - log_normal_density(z));
}

/* The slope of a score in a positive shape, which has no closed form, by a central difference. */
#define SHAPE_SLOPE(score, x, a) ((score(x, a * 1.00001) - score(x, a * .99999)) / (2e-5 * a))

BRANCHING double log_ndtr(double z) {
  if (z > -30) return z > 0 ? log1p(-.5 * erfc(z / sqrt(2))) : log(.5 * erfc(-z / sqrt(2)));
  double r = 1 / (z * z), series = CUBIC(r, 1., -1., 3., CUBIC(r, -15., 105., -945., 10395.));
  return log_normal_density(z) + log(series / -z);
}

/* The score of a lower tail of at most 1/2, from its logarithm. Far out, by Newton's method. */
BRANCHING double ndtri_exp(double log_tail) {
  if (!(log_tail < -600)) return ndtri(exp(log_tail));
  double z = -sqrt(2) * sqrt(-log_tail);
  for (int i = 0; i < 5 && z > -1e10; i++) z += (log_ndtr(z) - log_tail) / (z + 1 / z);
  return z;
}

BRANCHING double from_tails(double log_below, double log_above) {
  return ndtri_exp(smaller(log_below, log_above)) * (log_below < log_above ? 1 : -1);
}

/* The score of a value with this log probability below it. */
BRANCHING double from_below(double log_p) {
  return log_p < -LOG_2 ? ndtri_exp(log_p) : -ndtri(-expm1(log_p));
}

BRANCHING double log_between(double low, double high) {
  if (!(low < high)) return -INFINITY;
  double middle = (low + high) / 2, width = high - low;
  if (width * (1 + fabs(middle)) < 1e-5) return log(width) + log_normal_density(middle);
  double inner = log_ndtr(middle > 0 ? -low : high), outer = middle > 0 ? -high : low;
  return outer == -INFINITY ? inner : inner + log(-expm1(log_ndtr(outer) - inner));
}

BRANCHING double truncated_normal(double low, double high, double fresh) {
  if (!(low < high)) return NAN;
  double u = log_ndtr(fresh), v = log_ndtr(-fresh);
  double below = log_add_exp(v + log_ndtr(low), u + log_ndtr(high));
  double above = log_add_exp(v + log_ndtr(-low), u + log_ndtr(-high));
  return smaller(larger(from_tails(below, above), nextafter(low, INFINITY)), high);
}

/* d - log(1 + d) for d = (x - a) / a, with all its digits. */
BRANCHING double gamma_deviance(double x, double a) {
  double d = (x - a) / a;
  if (fabs(d) < 1e-3) return d * d * CUBIC(d, 1. / 2, -1. / 3, 1. / 4, d / 6 - 1. / 5);
  return d - (d < -.5 ? log(x) - log(a) : log1p(d));
}

/* The logarithm of x times the density at x. */
BRANCHING double log_gamma_kernel(double x, double a) {
  if (a < 10) return a * log(x) - x - log_gamma(a);
  return .5 * log(a) - LOG_ROOT_2_PI - stirling_error(a) - a * gamma_deviance(x, a);
}

/* By the series for the lower tail, or Legendre's continued fraction for the upper. */
BRANCHING double gamma_score(double x, double a) {
  if (!(a > 0 && a < INFINITY && x == x)) return NAN;
  if (x <= 0 || x == INFINITY) return x > 0 ? INFINITY : -INFINITY;
  if (a > 1e6) { /* both would be slow, and Barndorff-Nielsen's r* is as good */
    double d = (x - a) / a, r = sign(d) * sqrt(2 * a) * sqrt(gamma_deviance(x, a));
    return r + (fabs(d) < 1e-6 ? 1 / (3 * sqrt(a)) : log(d * sqrt(a) / r) / r);
  }
  double kernel = log_gamma_kernel(x, a);
  if (x < a + 1 || (a > .1 && x < a + 4)) {
    double term = 1, total = 1;
    for (double k = a + 1; term > 1e-17 * total; k++) total += term *= x / k;
    return from_below(kernel + log(total / a));
  }
  double b = x + 1 - a, fraction = b, c = b, d = 0;
  for (int i = 1; i < 100000 && fabs(c * d - 1) > 1e-15; i++) {
    b += 2;
    d = 1 / (b + i * (a - i) * d), c = b + i * (a - i) / c;
    fraction *= c * d;
  }
  return -from_below(kernel - log(fraction));
}

/* The logarithm of the beta function at df / 2 and 1 / 2. */
BRANCHING double log_student_constant(double df) {
  double a = df / 2, errors = stirling_error(a) - stirling_error(a + .5);
  if (a < 10) return log_gamma(a) - log_gamma(a + .5) + .5 * log(PI);
  return .5 - a * log1p(.5 / a) + .5 * log(PI / a) + errors;
}

/* log(1 + t^2 / df), where the square may overflow. */
BRANCHING double log_student_base(double t, double df) {
  return fabs(t) < 1e100 ? log1p(t * t / df) : 2 * log(fabs(t)) - log(df);
}

BRANCHING double log_student_density(double t, double df) {
  return -(df + 1) / 2 * log_student_base(t, df) - .5 * log(df) - log_student_constant(df);
}

/* The continued fraction of the incomplete beta function. */
BRANCHING double beta_fraction(double x, double a, double b) {
  double fraction = 1, c = 1, d = 0;
  for (int i = 1, settled = 0; i < 100000 && settled < 2; i++) {
    double m = i / 2, top = i % 2 ? -(a + m) * (a + b + m) : m * (b - m);
    top *= x / ((a + i - 1) * (a + i));
    d = 1 / (1 + top * d), c = 1 + top / c;
    fraction *= c * d;
    settled = fabs(c * d - 1) > 1e-15 ? 0 : settled + 1;
  }
  return fraction;
}

BRANCHING double student_score(double t, double df) {
  if (!(df > 0)) return NAN;
  if (t == 0 || !(fabs(t) < INFINITY) || df == INFINITY) return t;
  double base = log_student_base(t, df), a = df / 2;
  if (df > 1e6) return sign(t) * sqrt((df - .5) * base); /* Hill (1970), good to 1 / df */
  double rest = -expm1(-base), kernel = .5 * log(rest) - a * base - log_student_constant(df);
  if (rest < 1.5 / (a + 2.5)) return sign(t) * ndtri(.5 + exp(kernel) / beta_fraction(rest, .5, a));
  return -sign(t) * from_below(kernel - log(df * beta_fraction(exp(-base), a, .5)));
}
