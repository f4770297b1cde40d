"""The peers for long tables: pygformula, and NumPyro's solver of differential equations."""

import os
import sys
import types

import numpy as np
import pandas as pd
from protocol import serve, timed


def gformula(data, bootstrap_samples):
    """The natural course, never and always treating, with the bootstrap on every core."""
    import matplotlib

    matplotlib.use = lambda _: None  # pygformula asks for a window when it is imported
    # The wheel of pygformula 1.2.0 lacks the module that holds its version number.
    sys.modules["pygformula.version"] = types.SimpleNamespace(__version__="1.2.0")
    import joblib
    from pygformula import ParametricGformula
    from pygformula.interventions import static

    past = "lag_cumavg1_L1 + lag_cumavg1_L2 + L3 + t0"

    def run():
        model = ParametricGformula(
            obs_data=pd.DataFrame(data),
            id="id",
            time_name="t0",
            time_points=7,
            covnames=["L1", "L2", "A"],
            covtypes=["binary", "bounded normal", "binary"],
            covmodels=[
                f"L1 ~ lag1_A + lag2_A + {past}",
                f"L2 ~ lag1_A + L1 + {past}",
                f"A ~ lag1_A + L1 + L2 + {past}",
            ],
            basecovs=["L3"],
            outcome_name="Y",
            outcome_type="survival",
            ymodel="Y ~ A + L1 + L2 + L3 + lag1_A + lag1_L1 + lag1_L2",
            compevent_name="D",
            compevent_model="D ~ A + L1 + L2 + L3 + t0",
            int_descript=["Never", "Always"],
            Intervention1_A=[static, np.zeros(7)],
            Intervention2_A=[static, np.ones(7)],
            nsamples=int(bootstrap_samples),
            parallel=True,
            ncores=os.cpu_count(),
        )
        with joblib.parallel_config(backend="multiprocessing"):  # which inherits that module
            model.fit()
        return model.summary_dict["gformula_results"].query("t0 == 6")

    seconds, results = timed(run)
    return {
        "seconds": seconds,
        "risks": results["g-form risk (NICE-parametric)"].to_numpy(float),
    }


def lotka_volterra(data):
    """With the solver's tolerances from NumPyro's own example, and a chain on each device.

    It is started near the answer, as from its default start or the median a chain stays in a
    wrong mode.
    """
    import numpyro

    numpyro.set_host_device_count(4)
    import jax
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from jax.experimental.ode import odeint
    from numpyro.infer import MCMC, NUTS

    def rates(state, _, theta):
        hare, lynx = state
        return jnp.stack([(theta[0] - theta[1] * lynx) * hare, (theta[3] * hare - theta[2]) * lynx])

    def model(counts):
        means, sds = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
        theta = numpyro.sample("theta", dist.TruncatedNormal(means, sds, low=0))
        start = numpyro.sample("start", dist.LogNormal(np.log(10), 1).expand([2]))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
        years = jnp.arange(float(len(counts)))
        states = odeint(rates, start, years, theta, rtol=1e-6, atol=1e-5, mxstep=1000)
        numpyro.sample("counts", dist.LogNormal(jnp.log(states), sigma), obs=counts)

    near = {"theta": [0.5, 0.03, 0.8, 0.025], "start": [30.0, 5.0], "sigma": [0.3, 0.3]}
    start_near_the_answer = numpyro.infer.init_to_value(
        values={k: jnp.array(x) for k, x in near.items()}
    )

    def run():
        sampler = MCMC(
            NUTS(model, dense_mass=True, init_strategy=start_near_the_answer),
            num_warmup=1000,
            num_samples=1000,
            num_chains=4,
            progress_bar=False,
        )
        sampler.run(jax.random.key(0), np.stack([data["hare"], data["lynx"]], 1))
        return np.asarray(sampler.get_samples(group_by_chain=True)["theta"])

    seconds, theta = timed(run)
    return {"seconds": seconds, "theta": theta}


serve(globals())
