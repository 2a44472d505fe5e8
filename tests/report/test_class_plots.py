import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

import jaxsl as sl

X, Y = np.array([[0, 0], [1, 2], [2, 1], [3, 3], [4, 5], [5, 4]]), [0, 0, 0, 1, 1, 1]


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_regions_show_the_fitted_and_the_bayes_boundary(tmp_path):
    fit = sl.fit(sl.LDA(), X, Y)
    figure = fit.plot_regions(tmp_path / "a.png", X=X, y=Y, problem=sl.problems.hyperbolas())
    fitted, bayes = (lines.get_paths()[0].vertices for lines in figure.axes[0].collections)
    np.testing.assert_allclose(fitted.sum(axis=1), 5, atol=1e-3)
    np.testing.assert_allclose(np.diff(bayes**2), 8 * np.log(1.5) / 3, atol=1e-3)
    assert legend(figure) == ["0", "1", "boundary", "Bayes boundary"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_rejected_region_is_where_decide_rejects_and_labels_stay_text():
    fit, ax = sl.fit(sl.LDA(), X, np.array(["$a^$", "_b"])[Y]), Figure().subplots()
    figure = fit.plot_regions(reject_cost=0.1, limits=[(0, 5), (0, 5)], ax=ax)
    figure.draw_without_rendering()
    assert figure is ax.figure
    assert legend(figure) == [r"\$a^\$", " _b", "rejected", "boundary"]
    edge = fit.predict_proba(ax.collections[-1].get_paths()[0].vertices)
    np.testing.assert_allclose(edge.min(axis=1), 0.1, atol=1e-3)


def test_densities_and_posteriors_of_one_input():
    fit = sl.fit(sl.LDA(), [0, 1, 2, 3], [0, 0, 1, 1])
    first, second, evidence = fit.plot_densities().axes[0].lines
    np.testing.assert_allclose(first.get_ydata(), scipy.stats.norm.pdf(first.get_xdata(), 0.5, 0.5))
    np.testing.assert_allclose(evidence.get_ydata(), (first.get_ydata() + second.get_ydata()) / 2)
    lines = fit.plot_posteriors(problem=sl.problems.gaussian_classes([0, 2], 1), limits=(-2, 4)).axes[0].lines
    x = lines[1].get_xdata()
    np.testing.assert_allclose(lines[1].get_ydata(), scipy.stats.logistic.cdf(8 * (x - 1.5)))
    np.testing.assert_allclose(lines[3].get_ydata(), scipy.stats.logistic.cdf(2 * (x - 1)))


def test_plots_refuse_what_they_cannot_show():
    fit = sl.fit(sl.LDA(), X, Y)
    with pytest.raises(ValueError, match="1 continuous input"):
        fit.plot_posteriors()
    with pytest.raises(ValueError, match="limits"):
        fit.plot_regions(limits=(0, 1))
    with pytest.raises(ValueError, match="go together"):
        fit.plot_regions(X=X)
