"""The playground: its session, its server on loopback, and its page in Chromium."""

import http.client
import json
import signal
import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest
import reference
from browser import needs_chromium, visit
from playwright.sync_api import expect
from processes import ended, python

import jaxffn as ffn
from jaxffn.play.server import Server
from jaxffn.play.session import Request, Session
from jaxffn.play.settings import DEFAULT

NAME = "<img src=x onerror=alert(1)>"


def ask(session, action="change", **fields):
    own = {"change": fields} if action == "change" else fields
    return session.answer(Request.model_validate({"action": action, **own}))


def weights_of(reply):
    frame = reply["frame"]
    pairs = zip(frame["weights"], frame["biases"][1:], strict=True)
    return {"layers": [{"weights": weights, "bias": bias} for weights, bias in pairs]}


@pytest.fixture
def session():
    with closing(Session(ffn.load_spec(DEFAULT))) as session:
        yield session


@pytest.fixture
def own_table(tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 3))
    rows = [f"{a},north,{b},{c},{[NAME, 'b', 'c'][int(a > 0) + (b > 0)]}" for a, b, c in x]
    (path := tmp_path / "own.csv").write_text("\n".join([f"{NAME},town,b,c,y", *rows]))
    spec = ffn.load_spec(DEFAULT | {"data": {"source": str(path), "target": "y"}})
    with closing(Session(spec)) as session:
        yield session


@contextmanager
def served(session):
    with Server(session, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_training_the_yaml_ends_on_the_weights_that_the_page_shows(session, tmp_path):
    def check(reply):
        (path := tmp_path / "spec.yaml").write_text(reply["yaml"])
        reference.assert_close(ffn.fit(path).params, weights_of(reply), 2e-5)

    ask(session, "step")
    check(ask(session, "step"))
    ask(session, learning_rate=0.1)
    check(ask(session, "step"))
    reply = ask(session, "weight", weight={"layer": 1, "source": 2, "unit": 3, "value": -7.5})
    assert reply["frame"]["weights"][1][2][3] == -7.5
    assert reply["epoch"] == 3
    check(reply)


def test_a_new_learning_rate_compiles_nothing_and_keeps_the_weights(session, compilations):
    while not (before := ask(session, "step" if not compilations else "look"))["settled"]:
        compilations.append(None)
    compilations.clear()
    assert weights_of(ask(session, learning_rate=0.3)) == weights_of(before)
    assert weights_of(ask(session, "step")) != weights_of(before)
    assert not compilations


def test_reset_goes_back_and_reseed_does_not(session):
    first = weights_of(ask(session, "look"))
    ask(session, "step")
    assert weights_of(ask(session, "reset")) == first != weights_of(ask(session, "reseed"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [65]}, "up to 64 neurons"),
        ({"hidden": [2] * 7}, "up to 6 hidden layers"),
        ({"features": []}, "one input at least"),
        ({"features": ["exp(x1)"]}, "those that are offered"),
        ({"dataset": __file__}, "no data set"),
        ({"dataset": "your table"}, "no data set"),
        ({"activation": "tanhh"}, "Did you mean 'tanh'"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(session, change, message):
    before = ask(session, "step")
    with pytest.raises((ffn.SpecError, ffn.DataError), match=message):
        ask(session, **change)
    after = ask(session, "look")
    assert (after["yaml"], weights_of(after)) == (before["yaml"], weights_of(before))


def test_a_diverged_run_is_a_message_over_its_last_sound_weights(session):
    ask(session, dataset="plane", hidden=[], optimizer="sgd", learning_rate=10)
    replies = [ask(session, "step") for _ in range(5)]
    assert "Lower the learning rate" in replies[-1]["stopped"]
    json.dumps(replies, allow_nan=False)
    assert weights_of(ask(session, learning_rate=0.01)) == weights_of(replies[-1])
    assert not ask(session, "step")["stopped"]


def test_a_table_plays_on_any_two_of_its_numbers(own_table):
    reply = ask(own_table, columns=["c", NAME])
    assert reply["settings"]["choices"]["columns"] == (NAME, "b", "c")
    assert [axis["name"] for axis in reply["layout"]["axes"]] == ["c", NAME]
    assert len(reply["layout"]["classes"]) == 3
    assert sum(dot[-1] for dot in reply["layout"]["dots"]) == 27  # are held out
    assert "Output layer, backwards" in ask(own_table, "trace", row=5)["trace"]


def test_the_server_answers_its_own_page_alone(own_table):
    def status(path, body=None, **headers):
        with closing(http.client.HTTPConnection(*server.server_address)) as connection:
            headers = {"Content-Type": "application/json"} | headers
            connection.request("POST" if body else "GET", path, body, headers)
            return connection.getresponse().status

    with served(own_table) as server:
        root, look = server.root, '{"action": "look"}'
        assert server.server_address[0] == "127.0.0.1"
        assert status(root) == status(f"{root}ask", look) == 200
        assert status("/") == status("/ask", look) == status(root, Host="other.test") == 403
        assert status(f"{root}ask", look, Origin="http://other.test") == 403
        assert status(f"{root}ask", look, **{"Content-Type": "text/plain"}) == 403
        assert status(f"{root}../server.py") == status(f"{root}server.py") == 404
        assert status(f"{root}ask", look + " " * 17_000) == 413


def test_ctrl_c_ends_it_cleanly():
    process = python("-m", "jaxffn", "play", "xor")
    while "Ctrl-C" not in process.stdout.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert ended(process) == [(0, "")]


@needs_chromium
@pytest.mark.parametrize("width", [1360, 375])
def test_the_page_in_a_browser(own_table, width):
    with served(own_table) as server, visit(server.url, width) as (page, requests):
        expect(page.locator(".legend")).to_contain_text(NAME)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.get_by_label("Data set").select_option("moons")
        expect(page.locator("#yaml")).to_contain_text("moons")
        page.get_by_role("button", name="Step").click()
        expect(page.locator("#epoch")).to_have_text("1")
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#figures span").first).to_contain_text("100.0% right")
        page.get_by_role("button", name="Pause").click()

        page.get_by_label("hidden 1, neuron 2").hover()
        expect(page.locator(".loupe")).to_contain_text("hidden 1, neuron 2 · bias")
        page.locator(".grip").last.dispatch_event("click")
        expect(page.locator("#editor")).to_contain_text("Weight from neuron 8 to output")
        page.locator("#editor input").fill("0")
        page.keyboard.press("Enter")
        expect(page.get_by_label("hidden 2, neuron 8")).to_contain_text("unused")

        plot, (x, y) = page.locator(".plot canvas"), page.evaluate("scene.layout.dots[0]")[1:3]
        scale = plot.bounding_box()["width"] / 1000
        plot.click(position={"x": x * scale, "y": y * scale})
        expect(page.locator("#trace")).to_contain_text("Hidden layer 1, backwards")
        page.get_by_role("button", name="Close").click()

        page.get_by_label("Neurons in hidden layer 1").fill("1000")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("up to 64 neurons")
        expect(page.get_by_label("Neurons in hidden layer 1")).to_have_value("8")
        page.get_by_role("button", name="Reset").click()
        expect(page.locator("#epoch")).to_have_text("0")
    assert all(url.startswith(server.url) for url in requests)
