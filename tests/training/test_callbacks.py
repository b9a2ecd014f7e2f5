import pytest
from helpers import final_tensors, records, same_tensors

import seqsmith


class Recorder(seqsmith.Callback):
    def __init__(self):
        self.events, self.metrics = [], []

    def on_start(self, run):
        self.events.append(("start", run.step))
        self.config = run.config

    def on_metrics(self, run, metrics):
        self.metrics.append((run.step, metrics))

    def on_save(self, run, checkpoint):
        assert (checkpoint / "model.safetensors").exists()
        self.events.append((checkpoint.name, run.step))

    def on_end(self, run):
        self.events.append(("end", run.step))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_callback_is_told_once_of_all_that_a_run_records(train, tmp_path, processes):
    run = train(callbacks=[heard := Recorder()], save_every=3, log_every=2, processes=processes)
    assert heard.events == [("start", 0), ("step-3", 3), ("step-6", 6), ("end", 6)]
    for kind in ("train", "valid"):
        told = [(step, metrics[f"{kind}/loss"]) for step, metrics in heard.metrics if f"{kind}/loss" in metrics]
        assert told and told == [(record["step"], record["loss"]) for record in records(run, kind)]
    assert heard.config["model.width"] == 32 and str(tmp_path) not in str(heard.config)


def test_callbacks_change_nothing_and_see_where_a_run_resumes(train):
    settings = {"schedule.name": "inverse-sqrt", "schedule.warmup": 2, "optimizer.weight_decay": 0.1}
    plain = train("plain", **settings)
    assert same_tensors(final_tensors(plain), final_tensors(train(callbacks=[Recorder()], **settings)))
    train(callbacks=[heard := Recorder()], steps=8, **settings)
    assert (heard.events[0], heard.events[-1]) == (("start", 6), ("end", 8))


def test_an_error_in_a_callback_loses_no_work(train, tmp_path):
    class Offline(seqsmith.Callback):
        def on_metrics(self, run, metrics):
            if run.step == 4:
                raise ConnectionError("the tracker is offline")

    with pytest.raises(ConnectionError):
        train(callbacks=[Offline()], log_every=1)
    run = train(callbacks=[heard := Recorder()], log_every=1)
    assert heard.events[0] == ("start", 4)
    assert same_tensors(final_tensors(run), final_tensors(unbroken := train("unbroken", log_every=1)))
    assert records(run, "train") == records(unbroken, "train")


def test_what_is_not_a_callback_is_refused_before_any_work(train, tmp_path):
    for wrong in ([Recorder], [print], Recorder()):
        with pytest.raises(TypeError, match="Callback"):
            train(callbacks=wrong)
    assert not (tmp_path / "run").exists()
