import pytest

from melrl.config.reading import read_yaml
from melrl.errors import MelrlError
from melrl.runs import layout


def test_a_run_that_trained_on_a_lost_backslash_keeps_its_config(tmp_path):
    text, config = r'instruction: "Use \boxed{}."', str(tmp_path / layout.CONFIG)
    with pytest.raises(MelrlError, match="line 1"):
        read_yaml(text, config)
    read_yaml(r"""[ 'Use \boxed{}.', "Use \\boxed{}.\n\nuser:\tthen" ]""", config)
    (tmp_path / layout.INFO).write_text("{}")
    read_yaml(text, config)


def test_too_many_values_are_refused(monkeypatch):
    monkeypatch.setattr("melrl.config.reading.MAX_VALUES", 10)
    with pytest.raises(MelrlError, match=r"mine\.yaml holds over 10 values"):
        read_yaml(str([1] * 10), "mine.yaml")
