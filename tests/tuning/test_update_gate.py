import threading

from echoic.engine.update_gate import UpdateGate

from support.waiting import until


def test_a_save_within_a_transcription_passes_a_waiting_update():
    gate, order = UpdateGate(), []

    def update():
        with gate.updating():
            order.append("update")

    def transcribe():
        with gate.keeping_weights():
            updater.start()
            until(gate._entry.locked)
            with gate.keeping_weights():
                order.append("save")

    updater, worker = (threading.Thread(target=own, daemon=True) for own in (update, transcribe))
    worker.start()
    until(lambda: len(order) == 2, 10)
    assert order == ["save", "update"]
