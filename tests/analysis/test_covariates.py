import numpy as np
import pytest
import statsmodels.api as sm

from segment.analysis.covariates import build_design, fit_location_scale, fit_terms
from segment.errors import InputError


def fit_model(values, covariates):
    index = np.arange(len(values))
    terms = fit_terms(covariates, index)
    design = build_design(terms, covariates, len(values))
    return terms, design, fit_location_scale(values[:, None], design, index)


def test_a_curved_mean_and_a_growing_sd_are_recovered_as_statsmodels_recovers_them():
    rng = np.random.default_rng(0)
    age, site = rng.uniform(20, 80, 4000), rng.choice(["a", "b"], 4000)
    mean = (age / 40) ** 2 + (site == "b")
    sd = 0.1 * np.exp(age / 60) * np.where(site == "b", 2, 1)
    values = rng.normal(mean, sd)
    _, design, model = fit_model(values, {"age": age, "site": site})
    np.testing.assert_allclose(model.predict_mean(design)[:, 0], mean, atol=0.08)
    np.testing.assert_allclose(model.predict_sd(design)[:, 0], sd, rtol=0.08)
    adjusted = model.residualise(values[:, None], design)[:, 0]
    assert adjusted[site == "a"].std() == pytest.approx(adjusted[site == "b"].std(), rel=0.05)

    least_squares = sm.OLS(values, design.mean[:, :-1]).fit()
    gamma = sm.families.Gamma(sm.families.links.Log())
    variance = sm.GLM(least_squares.resid**2, design.variance[:, :-1], gamma).fit().fittedvalues
    np.testing.assert_allclose(model.predict_mean(design)[:, 0], least_squares.fittedvalues)
    np.testing.assert_allclose(model.predict_sd(design)[:, 0] ** 2, variance, rtol=0.01)


def test_a_site_of_one_participant_gets_the_common_sd():
    site = np.array(["a"] * 200 + ["b"])
    _, design, model = fit_model(np.random.default_rng(0).normal(size=201), {"site": site})
    assert model.predict_sd(design)[-1, 0] == pytest.approx(1, rel=0.15)


def test_an_unknown_site_is_the_average_site():
    values = np.random.default_rng(0).normal(np.repeat([0, 4], [30, 10]))
    terms, _, model = fit_model(values, {"site": np.repeat(["a", "b"], [30, 10])})
    design = build_design(terms, {"site": np.array(["c"])}, 1)
    assert model.predict_mean(design)[0, 0] == pytest.approx(values.mean())


def test_a_covariate_with_a_level_for_each_participant_raises_an_error():
    with pytest.raises(InputError, match="too few to fit 20 terms"):
        fit_model(np.arange(20.0), {"name": np.arange(20).astype(str)})
