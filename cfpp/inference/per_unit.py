def sample(facts, unknowns, method, progress, encoder):
    import pandas as pd

    assert not unknowns.free
    return {}, pd.DataFrame()
