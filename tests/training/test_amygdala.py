import numpy as np

from training.amygdala import trim_amygdalae


def test_the_shell_becomes_cortex_except_where_it_faces_the_hippocampus():
    left = np.full((20, 20, 30), 2)
    left[4:16, 4:16, 4:14], left[4:16, 4:16, 14:26] = 18, 17
    right = np.select([left == 18, left == 17], [54, 53], 41)
    labels = np.concatenate([left, right])
    trimmed = trim_amygdalae(labels)
    assert trimmed[10, 10, 3:15].tolist() == [2, 3, *[18] * 9, 17]
    assert trimmed[30, 10, 3:15].tolist() == [41, 42, *[54] * 9, 53]
    assert np.isin(labels[trimmed != labels], (18, 54)).all()
