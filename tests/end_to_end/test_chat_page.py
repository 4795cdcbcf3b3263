"""The tests in a browser run where `chromium` is installed."""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest
from running_server import serving, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'


class Browser:
    """One tab, driven through the DevTools protocol on a pair of pipes."""

    def __init__(self, process):
        self.process = process
        self.count = 0
        self.session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Log.enable")
        self.call("Runtime.enable")

    def call(self, method, **parameters):
        self.count += 1
        message = {"id": self.count, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (answer := self.receive()).get("id") != self.count:
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def receive(self):
        text = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "the browser has ended"
            text += byte
        return json.loads(text)

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll('{selector}')].map(node => node.textContent)")

    def visible(self, selector):
        return self.evaluate(f"document.querySelector('{selector}')?.checkVisibility()")

    def click(self, selector):
        self.evaluate(f"document.querySelector('{selector}').click()")

    def enter(self, text):
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def open(self, server, ready):
        self.call("Page.navigate", url=server.url)
        wait_until(lambda: self.visible(ready))

    def complaints(self):
        noted = [json.dumps(event) for event in self.events]
        return [text for text in noted if "exceptionThrown" in text or '"source": "security"' in text]


@pytest.fixture
def browser(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = [
        "--headless",
        "--remote-debugging-pipe",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--disable-gpu",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it does not start as root otherwise
    ]
    # The browser reads descriptor 3 and writes descriptor 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", chromium, *flags]
    alone = os.environ | {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=alone) as process:
        try:
            tab = Browser(process)
            yield tab
            (tmp_path / "page.png").write_bytes(base64.b64decode(tab.call("Page.captureScreenshot")["data"]))
            assert tab.complaints() == []
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def locked(binary, edited_smol):
    """A greedy server whose name is markup, and which needs a key."""
    model = edited_smol(generation_config={"temperature": 0.0})
    flags = ["--device", "cpu", "--api-key", "sesame", "--served-model-name", MARKUP, "--page-size", "1"]
    with serving(binary, model, *flags) as running:
        yield running


def test_the_page_needs_no_key_and_runs_only_its_own_script(locked):
    page, again = locked.request("/"), locked.request("/")
    assert (page.status, page.getheader("Content-Type")) == (200, "text/html; charset=utf-8")
    policy = page.getheader("Content-Security-Policy")
    (nonce,) = re.findall(r'<script nonce="(\w+)"', page.text)
    for rule in ["default-src 'none'", f"script-src 'nonce-{nonce}';", "frame-ancestors 'none'"]:
        assert rule in policy
    assert nonce not in again.text
    assert "sesame" not in page.text


def test_a_conversation_behind_a_key(browser, locked):
    browser.open(locked, "#key")
    browser.enter("wrong")
    wait_until(lambda: browser.texts("#notice") == ["The server refused that key."])
    browser.enter("sesame")
    wait_until(lambda: browser.visible("#message"))
    assert browser.texts("#model") == [MARKUP]

    messages = []
    for question in ["Rewrite: <h1>Hello</h1>", "What is the capital of France?"]:
        browser.enter(question)
        wait_until(lambda: browser.visible("#send"))
        messages.append({"role": "user", "content": question})
        answer = locked.request(
            "/v1/chat/completions", {"messages": messages}, {"Authorization": "Bearer sesame"}
        )
        messages.append(
            {"role": "assistant", "content": json.loads(answer.text)["choices"][0]["message"]["content"]}
        )
    assert browser.texts(".user, .content") == [message["content"] for message in messages]
    assert "<h1>" in messages[1]["content"]
    assert browser.texts("#model *, .user *, .content *") == []

    usage = json.loads(answer.text)["usage"]
    written, read = usage["completion_tokens"], usage["prompt_tokens"]
    figures = rf"[\d.]+ tokens/s · {written} tokens .* [1-9]\d+ of {read} prompt tokens cached"
    assert re.match(figures, browser.texts(".figures")[1])


def test_a_reply_streams_and_stops_and_an_error_returns_the_message(browser, locked):
    browser.open(locked, "#key")
    browser.enter("sesame")
    wait_until(lambda: browser.visible("#message"))
    browser.enter("Write a very long story about a dragon.")
    wait_until(lambda: any(browser.texts(".content")))
    assert browser.visible("#stop")
    browser.click("#stop")
    wait_until(lambda: browser.visible("#send") and locked.metric("num_running_reqs") == 0)
    assert browser.texts("#notice") == [""]

    browser.click("#clear")
    too_long = "1" * 9000
    browser.enter(too_long)
    wait_until(lambda: any(browser.texts("#notice")))
    assert "8192" in browser.texts("#notice")[0]
    assert browser.texts("article") == []
    assert browser.evaluate("document.querySelector('#message').value") == too_long
