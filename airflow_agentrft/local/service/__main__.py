"""Run the local service until interrupted, printing the variables that point a shell at it."""

import argparse
import shlex
import signal
import sys
import threading

from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.local.service import LocalService, Outcome
from airflow_agentrft.local.service.apis.quotas import Quotas


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m airflow_agentrft.local.service", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--region", default="us-west-2")
    parser.add_argument("--mlflow", action="store_true", help="also start a real MLflow server")
    parser.add_argument("--step-seconds", type=float, default=1, help="length of a simulated step")
    parser.add_argument("--phase-seconds", type=float, default=1, help="length of each other phase")
    parser.add_argument("--quota", type=int, help="concurrent jobs of each kind; default: no limit")
    parser.add_argument("--rate-limits", action="store_true", help="throttle at AWS's request rates")
    parser.add_argument("--hold", action="store_true", help="keep every job running until it is stopped")
    options = vars(parser.parse_args())
    quota, hold = options.pop("quota"), options.pop("hold")
    quotas = None if quota is None else dict.fromkeys(Quotas.quota_codes, quota)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalService(quotas=quotas, **options) as service:
            service.default_outcome = Outcome(hold=hold)
            for name, value in service.env.items():
                print(f"export {name}={shlex.quote(value)}")
            print(f"# Ready. Results are {service.backend.label}. Ctrl-C ends it.", flush=True)
            threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except AgentRFTError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
