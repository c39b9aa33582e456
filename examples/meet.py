"""One member of a gang. The first listens, and each of the others calls it."""

import socket
import sys
import time


def listen(address: tuple[str, int], callers: int) -> None:
    with socket.create_server(address) as server:
        ranks = []
        for _ in range(callers):
            connection, _ = server.accept()
            with connection, connection.makefile() as lines:
                ranks.append(int(lines.readline()))
    print(f"member 0 met {sorted(ranks)}")


def call(address: tuple[str, int], rank: int) -> None:
    # The members are granted together, but the first may not be listening yet.
    while True:
        try:
            with socket.create_connection(address) as connection:
                connection.sendall(f"{rank}\n".encode())
                return
        except ConnectionRefusedError:
            time.sleep(0.1)


def main(rank: str, size: str, host: str, port: str) -> None:
    if int(rank) == 0:
        listen((host, int(port)), int(size) - 1)
    else:
        call((host, int(port)), int(rank))


if __name__ == "__main__":
    main(*sys.argv[1:])
