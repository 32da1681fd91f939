"""One stream to a server, with a deadline on every call."""

import contextlib
import queue
import socket
import ssl
import threading
import time
from pathlib import Path
from typing import Any

import grpc
from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc

from corral.core.errors import InputError, SimulatorError
from corral.core.files import expand_home
from corral.core.yaml_files import read_text
from corral.integrations.dm_env_rpc.client.game import GameProcess
from corral.integrations.dm_env_rpc.client.options import RemoteOptions

SEED_HEADER = "corral-seed-setting"  # in this header `corral serve` names the Reset setting that seeds it
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a TCP connection of its own, which closes with the channel
)
_SERVER_SECONDS, _GAME_SECONDS = 30.0, 120.0
_TICK_SECONDS = 0.1
_CLOSING_SECONDS = 1.0


class Connection:
    """Waits for the server's port to open, and then starts a stream.

    Args:
        host: The server's name or address.
        port: Its port.
        options: The timeouts and the kind of channel.
        game: The process behind the address, if Corral started it. Its exit status and log explain a failure.
    """

    def __init__(self, host: str, port: int, options: RemoteOptions, game: GameProcess | None = None) -> None:
        self.address = join_address(host, port)
        self.is_usable = True  # after any failure, replies may no longer match requests
        self._game, self._timeout, self._kind = game, options.timeout, options.channel
        self._answered = False
        self._calling = threading.Lock()  # another thread may close the connection in the middle of a call
        credentials = _credentials(options)
        self._await_port(host, port, options.connect_timeout or (_GAME_SECONDS if game else _SERVER_SECONDS))
        named = [("grpc.ssl_target_name_override", options.tls_name)] if options.tls_name else []
        if credentials is None:
            self._channel = grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.secure_channel(self.address, credentials, [*_CHANNEL_OPTIONS, *named])
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies = dm_env_rpc_pb2_grpc.EnvironmentStub(self._channel).Process(iter(self._requests.get, None))
        self._deadline = _Deadline(self._replies)

    def _await_port(self, host: str, port: int, seconds: float) -> None:
        end = time.monotonic() + seconds
        while True:
            patience = min(max(end - time.monotonic(), _TICK_SECONDS), _SERVER_SECONDS)
            try:
                socket.create_connection((host, port), patience).close()
                return
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or error
            if self._game and (ending := self._game.ending()):
                raise self._failure(f"{ending} before it took a connection")
            if time.monotonic() > end:
                raise self._failure(f"took no connection within {seconds:g} s (connect_timeout): {reason}")
            time.sleep(0.05)

    def call(self, request: Any) -> Any:
        """Send an `EnvironmentRequest`, and return what the reply holds."""
        with self._calling:
            return self._call(request)

    def _call(self, request: Any) -> Any:
        kind = request.WhichOneof("payload")
        if not self.is_usable:
            raise self._failure(f"cannot take {_title(kind)} after its earlier failure")
        self.is_usable = False
        self._deadline.start(self._timeout)
        self._requests.put(request)
        try:
            reply = next(self._replies)
        except (grpc.RpcError, StopIteration) as error:
            raise self._failure(self._explain(error, _title(kind))) from None
        finally:
            self._deadline.stop()
        self._answered = True
        given = reply.WhichOneof("payload")
        if given == "error":
            raise self._failure(f"refused {_title(kind)}: {reply.error.message:.500}")
        if given != kind:
            raise self._failure(f"answered {_title(kind)} with {_title(given or 'nothing')}")
        self.is_usable = True
        return getattr(reply, kind)

    def header(self, key: str) -> str | None:
        """A value that came with the first reply."""
        return dict(self._replies.initial_metadata() or ()).get(key)

    def _explain(self, error: Exception, phase: str) -> str:
        if self._deadline.passed:
            return f"did not answer {phase} within {self._timeout:g} s (timeout)"
        if self._game and (ending := self._game.ending(patience=0.5)):
            return f"{ending} during {phase}"
        details = error.details() if isinstance(error, grpc.Call) else "it ended the stream"
        cause = str(details).rpartition("last error: ")[2].rstrip(". ")
        if not self._answered and isinstance(error, grpc.Call) and error.code() == grpc.StatusCode.UNAVAILABLE:
            return f"took no dm_env_rpc stream with channel={self._kind}: {cause:.300}"
        return f"was lost during {phase}: {cause:.300}"

    def _failure(self, what: str) -> SimulatorError:
        subject = f"The {'game' if self._game else 'server'} at {self.address} {what.rstrip('. ')}."
        return SimulatorError(f"{subject} {self._game.last_words()}" if self._game else subject)

    def close(self, last_requests: list[Any]) -> None:
        """Send these last requests, wait briefly for the reply to the final one, and close the channel."""
        is_idle = self._calling.acquire(timeout=_CLOSING_SECONDS if last_requests else 0)
        try:
            if last_requests and is_idle and self._replies.is_active():
                self._deadline.start(_CLOSING_SECONDS)
                for request in last_requests:
                    self._requests.put(request)
                last = last_requests[-1].WhichOneof("payload")
                with contextlib.suppress(grpc.RpcError, ValueError):  # the latter after Ctrl-C in a call
                    any(reply.HasField(last) for reply in self._replies)
        finally:
            self.is_usable = False
            self._deadline.close()
            self._requests.put(None)
            self._channel.close()
            if is_idle:
                self._calling.release()


class _Deadline:
    """Cancels a stream whose reply is late. gRPC has deadlines only for a stream as a whole."""

    def __init__(self, stream: Any) -> None:
        self.passed = False
        self._due: tuple[int, float] | None = None  # which call is waiting, and for how long it may
        self._calls = 0
        self._stream, self._ended = stream, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def start(self, seconds: float) -> None:
        self._calls += 1
        self._due = self._calls, seconds

    def stop(self) -> None:
        self._due = None

    def close(self) -> None:
        self._ended.set()

    def _watch(self) -> None:
        seen, waited = None, 0.0
        while not self._ended.wait(_TICK_SECONDS):
            due = self._due
            # Ticks are counted, because the clock runs on while a scheduler suspends the job.
            seen, waited = due, waited + _TICK_SECONDS if due == seen else 0.0
            if due and waited >= due[1]:
                self.passed = True
                self._stream.cancel()
                return


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _title(kind: str) -> str:
    return kind.title().replace("_", "")


def _credentials(options: RemoteOptions) -> grpc.ChannelCredentials | None:
    if options.channel == "tls":
        authority = read_pem(options.tls_ca) if options.tls_ca else None
        own = read_key_pair(options.tls_key, options.tls_cert) if options.tls_key and options.tls_cert else ()
        return grpc.ssl_channel_credentials(authority, *own)
    return grpc.local_channel_credentials() if options.channel == "local" else None


def read_pem(path: Path) -> bytes:
    text = read_text(expand_home(path))
    if "-----BEGIN " not in text:
        raise InputError(f"{path} is not a certificate or a key in PEM form.")
    return text.encode()


def read_key_pair(key: Path, cert: Path) -> tuple[bytes, bytes]:
    """gRPC would take a wrong pair, and fail later without saying why."""
    pair = read_pem(key), read_pem(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(expand_home(cert), expand_home(key), password="")
    except ssl.SSLError:
        raise InputError(f"{key} is not the unencrypted private key of the certificate {cert}.") from None
    return pair
