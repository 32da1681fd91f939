"""The calls of Windows' API that the standard library lacks. Each raises `OSError` when it fails."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

_library = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result_type: Any, *argument_types: Any) -> Callable[..., int]:
    native = _library[name]
    native.restype, native.argtypes = result_type, argument_types

    def call(*arguments: Any) -> int:
        if not (result := native(*arguments)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(result)

    return call


close_handle = _function("CloseHandle", BOOL, HANDLE)
open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
set_job_information = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
terminate_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
open_event = _function("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
set_event = _function("SetEvent", BOOL, HANDLE)


def wait_for(handle: int) -> None:
    _library.WaitForSingleObject(HANDLE(handle), DWORD(0xFFFFFFFF))  # with no time limit
