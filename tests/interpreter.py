"""Triton's interpreter, without two kinds of work that take most of its time and change no result."""

import dataclasses
import functools
import importlib.util
from unittest import mock


@functools.cache
def speed_up_interpreter():
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # It works out whether each integer sum overflows, and looks at the answer only in its debug mode.
    builder = interpreter.interpreter_builder
    mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)).start()

    # It patches triton.language anew for every call of a device function. Once for each module and launch is enough.
    patched, patch_language, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    mock.patch.object(interpreter, "_patch_lang", patch_once).start()
    mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh).start()
