import numpy as np

from rcal_dist.report import data_issues


def test_suggested_classes_take_turns_and_the_surest_stay_first(monkeypatch):
    monkeypatch.setattr(data_issues, "WRONG_LABELS", 5)
    surest_first = np.array([70, 60, 50, 40, 30, 20, 10])
    suggested = np.array([3, 3, 3, 3, 1, 1, 2])
    assert data_issues._varied(surest_first, suggested).tolist() == [70, 60, 30, 20, 10]
