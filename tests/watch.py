"""Note the collective calls that this process makes, by the general way or by the short one."""

from contextlib import contextmanager
from unittest import mock

from normfuse.comm.call import Call
from normfuse.comm.endpoint import Endpoint
from normfuse.runtime.request import POSITIONAL, Request


@contextmanager
def collective_calls():
    """Yields a list, which gains (op, max_sms, the first request's flags) for each call."""
    made, run, launch = [], Endpoint.run, Endpoint.launch
    head = Call._fields.index("first")

    def watch_run(end, call):
        made.append((call.op, call.max_sms, call.first.flags))
        run(end, call)

    def watch_launch(end, arguments, *rest):
        if has_launched := launch(end, arguments, *rest):
            first = Request(*arguments[head : head + POSITIONAL])
            made.append((arguments[0], arguments[head - 1], first.flags))
        return has_launched

    with mock.patch.multiple(Endpoint, run=watch_run, launch=watch_launch):
        yield made
