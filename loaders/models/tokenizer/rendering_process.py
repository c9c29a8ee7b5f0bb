"""The process in which transformers renders chat templates: a line of JSON in, and one out.

It is run as a script, and imports nothing of qpack's.
"""

import json
import resource
import signal
import sys
from pathlib import Path
from typing import Any

_LONGEST_ERROR = 1000
# A template may hold this many copies of its messages, beside the memory that it is allowed.
_COPIES = 16


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    # transformers would spend seconds on importing torch.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    # The alarm's default action ends the process even inside a call to C.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        most = used + request["memory"] + _COPIES * len(line)
        most = most if soft == resource.RLIM_INFINITY else min(most, soft)
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        try:
            text = render_jinja_template(**request["arguments"])[0][0]
            if len(text) > request["characters"] + len(line):
                raise ValueError(f"it wrote {len(text):,} characters")
            answer = {"text": text}
        except MemoryError:
            answer = {"error": f"it needs over {request['memory'] >> 20} MiB of memory"}
        except Exception as error:
            answer = {"error": (str(error) or repr(error))[:_LONGEST_ERROR]}
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
