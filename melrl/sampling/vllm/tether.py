"""`python tether.py FOLDER PROGRAM ...` runs a program, and ends all of its processes when standard input closes.

The trainer holds the other end of that pipe, which the system closes however the trainer dies. The program's temporary
folder is then removed.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 10


def main(folder: str, command: list[str]) -> int:
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, number)

    def end_with_the_trainer() -> None:
        os.read(sys.stdin.fileno(), 1)
        send(signal.SIGTERM)
        threading.Event().wait(GRACE_SECONDS)
        send(signal.SIGKILL)

    # A scheduler signals every process of a job, and this one must outlive the program.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_trainer, daemon=True).start()
    status = program.wait()
    send(signal.SIGKILL)  # workers that it left behind would keep their GPUs
    shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
