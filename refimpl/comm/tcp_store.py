"""The store over TCP: one process serves it, and every rank connects to that."""

import contextlib
import socket
import struct
import threading
import time

from refimpl.comm.store import DEFAULT_TIMEOUT, MemoryStore, Store
from refimpl.errors import CommTimeoutError, InvalidArgumentError, PeerFailedError

_SET, _ADD, _FETCH = range(3)
_FOUND, _MISSING, _REFUSED = range(3)
# A request is its command, a number, and the lengths of the key and value that follow.
_REQUEST = struct.Struct("!BqII")
_REPLY = struct.Struct("!BI")


class TCPStore(Store):
    """Connect to the store at ``host:port``, and serve it too if ``is_server``.

    A server that is given port 0 picks a free one, which :attr:`port` then holds.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        is_server: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(timeout)
        self._server = _Server(host, port) if is_server else None
        self.host = host
        self.port = self._server.port if self._server else port
        self._socket = _connect(host, self.port, timeout)
        self._lock = threading.Lock()

    def set(self, key: str, value: bytes) -> None:
        self._ask(_SET, key, value=value)

    def add(self, key: str, amount: int) -> int:
        return int(self._ask(_ADD, key, amount) or 0)

    def fetch(self, key: str, timeout: float) -> bytes | None:
        return self._ask(_FETCH, key, int(timeout * 1000))

    def close(self) -> None:
        self._socket.close()
        if self._server:
            self._server.close()

    def _ask(self, command: int, key: str, number: int = 0, value: bytes = b"") -> bytes | None:
        name = key.encode()
        request = _REQUEST.pack(command, number, len(name), len(value)) + name + value
        with self._lock:
            try:
                self._socket.sendall(request)
                status, length = _REPLY.unpack(_receive(self._socket, _REPLY.size))
                reply = _receive(self._socket, length)
            except OSError as error:
                raise PeerFailedError(f"lost the store at {self.host}:{self.port}") from error
        if status == _REFUSED:
            raise InvalidArgumentError(reply.decode())
        return reply if status == _FOUND else None


class _Server:
    def __init__(self, host: str, port: int) -> None:
        self._values = MemoryStore()
        self._listener = socket.create_server((host, port))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="refimpl store", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            while True:
                command, number, *lengths = _REQUEST.unpack(_receive(client, _REQUEST.size))
                key, value = (_receive(client, length) for length in lengths)
                status, reply = self._answer(command, key.decode(), number, value)
                client.sendall(_REPLY.pack(status, len(reply)) + reply)

    def _answer(self, command: int, key: str, number: int, value: bytes) -> tuple[int, bytes]:
        if command == _SET:
            self._values.set(key, value)
            return _FOUND, b""
        if command == _ADD:
            try:
                return _FOUND, str(self._values.add(key, number)).encode()
            except InvalidArgumentError as error:
                return _REFUSED, str(error).encode()
        found = self._values.fetch(key, number / 1000)
        return (_MISSING, b"") if found is None else (_FOUND, found)


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((host, port))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise CommTimeoutError(f"no store at {host}:{port} after {timeout:g} s") from None
            time.sleep(0.05)


def _receive(connection: socket.socket, count: int) -> bytes:
    data = connection.recv(count, socket.MSG_WAITALL) if count else b""
    if len(data) < count:
        raise ConnectionError("the connection closed")
    return data
