"""Runs one call of an executor, in its container. It travels in a zip file with cloudpickle.

It must start under any Python 3, to say if that is the wrong one.
"""

import os
import pickle
import sys
import traceback


def main(version: str, buffer_count: str) -> None:
    own = ".".join(map(str, sys.version_info[:2]))
    if own != version:
        sys.exit(
            "this node's " + sys.executable + " is Python " + own + ", and the call was made by "
            "Python " + version + "; give the executor a `python` or an `image` of that version"
        )
    import cloudpickle

    # The call may change its directory.
    home = os.getcwd()
    sys.path.insert(1, home)
    del sys.argv[1:]
    try:
        buffers = []
        for number in range(int(buffer_count)):
            with open(".creel/buffer-" + str(number), "rb") as file:
                buffers.append(bytearray(os.fstat(file.fileno()).st_size))
                file.readinto(buffers[-1])
        with open(".creel/call", "rb") as file:
            function, args, kwargs = pickle.load(file, buffers=buffers)
        outcome, trace = function(*args, **kwargs), None
    except BaseException as error:
        outcome, trace = error, traceback.format_exc()

    with open(os.path.join(home, ".creel/result"), "wb") as result:
        # The traceback has a pickle of its own, so that it arrives even if the exception cannot.
        pickle.dump(trace, result)
        try:
            cloudpickle.dump(outcome, result)
        except Exception as error:
            what = "result" if trace is None else "exception"
            failure = pickle.PicklingError("cannot pickle the call's " + what + ": " + str(error))
            result.seek(0)
            result.truncate()
            pickle.dump(trace or traceback.format_exc(), result)
            pickle.dump(failure, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
