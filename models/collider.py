"""Why do the good-looking stars seem less talented? Selection on a collider. All is simulated.

Looks and talent are independent, and either can make a person famous. Among the famous, good looks
are evidence of less talent, but changing the looks changes no one's talent.
"""

import pyro
import pyro.distributions as dist

import cfpp


def model():
    with cfpp.units():
        handsome = pyro.sample("handsome", dist.Bernoulli(0.5))
        talent = pyro.sample("talent", dist.Normal(0, 1))
        luck = pyro.sample("luck", dist.Normal(0, 1))
        pyro.deterministic("famous", talent + 2 * handsome + luck > 2)


def answers(**options) -> dict:
    people = cfpp.SCM(model).simulate(1000, **options)
    stars = {"famous": 1}
    talent = people.mean("talent", among=stars, by="handsome")
    return {
        "talent of handsome stars against plain": talent.sel(handsome=1) - talent.sel(handsome=0),
        "effect of looks on their talent": cfpp.effect(people, "handsome", "talent", among=stars),
        "stars who would be famous if plain": people.do(handsome=0).mean("famous", among=stars),
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
