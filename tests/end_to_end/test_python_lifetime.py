"""How katydid.Engine's calls, and the engine itself, come to an early end."""

import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from running_server import PATIENCE, wait_until
from scripted_model import write_model

sys.path.append(str(Path(__file__).parents[1] / "checkpoint"))
from mock_hub import MODEL, MockHub

pytestmark = pytest.mark.unsanitized

# One request at a time, so a short one is answered only once an endless one has been aborted.
SINGLE = {"load_format": "dummy", "device": "cpu", "threads": 1, "max_running_requests": 1}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
SHORT = {"max_new_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, None, max_position_embeddings=1 << 18, num_hidden_layers=4)
    return folder


@pytest.fixture
def engine(package, model):
    with package.Engine(model, **SINGLE) as running:
        yield running


@pytest.fixture
def script(package_environment, model):
    """script(code) is a running interpreter, in which `start()` gives an engine."""
    opening = f"""
        import asyncio, os, signal, sys, threading, katydid
        ENDLESS, SHORT = {ENDLESS}, {SHORT}
        def start(**flags): return katydid.Engine({str(model)!r}, **{SINGLE}, **flags)
    """
    with contextlib.ExitStack() as stack:

        def run(code, **environment):
            source = textwrap.dedent(opening) + textwrap.dedent(code)
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", source],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=package_environment | environment,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def finish(process):
    output, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, log
    assert all(line.startswith("[") for line in log.splitlines()), log
    return output, log


async def assert_free(engine):
    answer = await asyncio.wait_for(engine.async_generate("a", SHORT), PATIENCE)
    assert answer["meta_info"]["completion_tokens"] == 2


def threads():
    return set(os.listdir("/proc/self/task"))


def test_leaving_a_stream_aborts_it(engine):
    for _ in engine.generate(["a", "b"], ENDLESS, stream=True):
        break
    asyncio.run(assert_free(engine))


def test_a_bad_prompt_aborts_the_rest_of_its_list(package, engine):
    with pytest.raises(package.InvalidRequest, match=r"input_ids\[50\]"):
        engine.generate(input_ids=[[5]] * 50 + [[9999]], sampling_params=ENDLESS)
    asyncio.run(assert_free(engine))


def test_a_cancelled_task_aborts_its_requests(engine):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(engine.async_generate(["a", "b"], ENDLESS), 0.1)
        await assert_free(engine)
        async for _ in await engine.async_generate("a", ENDLESS, stream=True):
            break
        await assert_free(engine)

    asyncio.run(main())


def test_shutdown_from_another_thread_ends_every_kind_of_call(package, model):
    before = threads()
    engine = package.Engine(model, **SINGLE)
    stream = engine.generate("a", ENDLESS, stream=True)
    next(stream)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        calls = [
            pool.submit(list, stream),
            pool.submit(engine.generate, ["a", "b"], ENDLESS),
            pool.submit(asyncio.run, engine.async_generate("a", ENDLESS)),
        ]
        wait_until(lambda: all(call.running() for call in calls))
        for shutdown in [pool.submit(engine.shutdown) for _ in range(2)]:
            shutdown.result(PATIENCE)
        for call in [*calls, pool.submit(engine.generate, "a")]:
            with pytest.raises(package.Error, match="has been shut down"):
                call.result(PATIENCE)
    wait_until(lambda: threads() <= before)


def test_an_engine_lives_as_long_as_its_streams_and_no_longer(package, model):
    before = threads(), set(os.listdir("/proc/self/fd"))
    stream = package.Engine(model, **SINGLE).generate("a", SHORT, stream=True)
    gc.collect()
    assert len(list(stream)[-1]["output_ids"]) == 2
    assert "katydid" not in [thread.name for thread in threading.enumerate()]
    wait_until(lambda: threads() <= before[0] and len(os.listdir("/proc/self/fd")) <= len(before[1]))


def test_an_engine_cannot_be_copied(engine):
    with pytest.raises(TypeError, match="one in each process"):
        copy.deepcopy(engine)


def test_ctrl_c_aborts_a_call_and_keeps_the_engine(script):
    # The timer's thread can run only if the call has released the GIL.
    process = script("""
        engine = start()
        for call in (
            lambda: engine.generate(["a", "b"], ENDLESS),
            lambda: list(engine.generate("a", ENDLESS, stream=True)),
            lambda: asyncio.run(engine.async_generate("a", ENDLESS)),
        ):
            try:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                call()
            except KeyboardInterrupt:
                print(len(engine.generate("a", SHORT)["output_ids"]))
    """)
    assert finish(process)[0].split() == ["2"] * 3


def test_ctrl_c_calls_off_a_download(script, model, tmp_path):
    with contextlib.closing(MockHub()) as hub:
        hub.publish(
            {file.name: file.read_bytes() for file in model.iterdir()} | {"model.safetensors": bytes(99)}
        )
        hub.faults["model.safetensors"] = ["stall"]
        code = f"""
            try: katydid.Engine({MODEL!r}, device="cpu", download_dir={str(tmp_path)!r})
            except KeyboardInterrupt: print("interrupted")
        """
        process = script(code, HF_HUB_OFFLINE="0", HF_ENDPOINT=hub.endpoint, HF_HUB_DOWNLOAD_TIMEOUT="600")
        wait_until(lambda: hub.downloads("model.safetensors"))
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        hub.closing.set()  # which breaks the connection, and would be answered by another try
        finish(process)
        assert len(hub.downloads("model.safetensors")) == 1


def test_ctrl_c_calls_off_the_loading_of_weights(script, tmp_path):
    # The template is read just before the weights, so a pipe in its place holds the loading there.
    pipe = tmp_path / "template.jinja"
    os.mkfifo(pipe)
    process = script(f"""
        try: start(chat_template={str(pipe)!r})
        except KeyboardInterrupt: print("interrupted")
    """)
    with pipe.open("w") as template:
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        template.write("{{ messages }}")
    assert "loaded in" not in finish(process)[1]


def test_python_exits_cleanly_with_calls_open(script):
    process = script("""
        engine = start()
        stream = engine.generate("a", ENDLESS, stream=True)
        next(stream)
        def keep_calling():
            while True:
                try: engine.generate("a", ENDLESS)
                except katydid.Error: pass
        threading.Thread(target=keep_calling, daemon=True).start()
        async def open_stream():
            global other
            other = await start().async_generate("a", ENDLESS, stream=True)
            await anext(other)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(open_stream())
        loop.close()
        print("done")
    """)
    assert finish(process)[0] == "done\n"


def test_a_forked_child_is_told_to_make_its_own_engine(script):
    process = script(
        """
        engine = start()
        stream = engine.generate("a", ENDLESS, stream=True)
        next(stream)
        if os.fork() == 0:
            for call in (lambda: engine.generate("a"), lambda: list(stream)):
                try: call()
                except katydid.Error as error: print("forked" in str(error))
            engine.shutdown()
            print(len(start().generate("a", SHORT)["output_ids"]))
            sys.exit()
        print(os.wait()[1])
        stream.close()
        print(len(engine.generate("a", SHORT)["output_ids"]))
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert finish(process)[0].split() == ["True", "True", "2", "0", "2"]
