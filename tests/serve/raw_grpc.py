"""A gRPC client on a bare socket, which can stop in mid-message as no real one will."""

import contextlib
import socket
import struct

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = 4
FIRST_WINDOW, LARGEST_FRAME = 65535, 16384


class RawConnection:
    """It obeys the server's flow control, and lets the server send nothing until `allow`."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.answered = set()  # Streams that have had headers.
        self.endings = {}  # Each finished stream's trailers, as HPACK.
        self.closed = False
        self._windows, self._first_window, self._unsent = {0: FIRST_WINDOW}, FIRST_WINDOW, {}
        self._received = b""
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 0))

    def call(self, method, message, missing=0):
        """Starts a call, whose message lacks its last `missing` bytes. `pump` sends it."""
        stream = 2 * len(self._windows) - 1
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        literals = (f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
        self._frame(HEADERS, END_HEADERS, stream, "".join(literals).encode())
        self._frame(DATA, 0, stream, struct.pack(">BI", 0, len(message) + missing))
        self._windows[stream] = self._first_window - 5
        self._windows[0] -= 5
        self._unsent[stream] = memoryview(message)
        return stream

    def allow(self, stream):
        for each in (0, stream):
            self._frame(WINDOW_UPDATE, 0, each, struct.pack(">I", 2**20))

    def pump(self, quiet=0.05):
        """Sends what the server will take, until it has been silent this long. Returns self."""
        try:
            while True:
                self.socket.settimeout(30)
                self._send_data()
                self.socket.settimeout(quiet)
                self._receive()
        except TimeoutError:
            pass
        except ConnectionError:
            self.closed = True
        return self

    def _send_data(self):
        for stream, data in self._unsent.items():
            while (n := min(len(data), LARGEST_FRAME, self._windows[0], self._windows[stream])) > 0:
                self._frame(DATA, 0, stream, data[:n])
                self._windows[0] -= n
                self._windows[stream] -= n
                self._unsent[stream] = data = data[n:]

    def _receive(self):
        if not (more := self.socket.recv(2**20)):
            raise ConnectionResetError
        self._received += more
        while len(data := self._received) >= (end := 9 + int.from_bytes(data[:3])):
            self._received = data[end:]
            self._handle(*struct.unpack(">BBI", data[3:9]), data[9:end])

    def _handle(self, kind, flags, stream, payload):
        if kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == SETTINGS and not flags:
            window = dict(struct.iter_unpack(">HI", payload)).get(4, self._first_window)
            for each in self._windows.keys() - {0}:
                self._windows[each] += window - self._first_window
            self._first_window = window
            self._frame(SETTINGS, ACK, 0, b"")
        elif kind == PING and not flags:
            self._frame(PING, ACK, 0, payload)
        elif kind == HEADERS:
            self.answered.add(stream)
            if flags & END_STREAM:
                self.endings[stream] = payload
        elif kind == RST_STREAM:
            self._unsent.pop(stream, None)

    def _frame(self, kind, flags, stream, payload):
        head = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        self.socket.sendall(head + payload)

    def close(self):
        with contextlib.suppress(OSError):
            self.socket.close()
