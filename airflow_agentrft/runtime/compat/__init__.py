"""The only code that names Airflow's internals, and that knows how Airflow 3.3 and 3.4 differ."""

import airflow

#: Airflow 3.4 brought task loops. It also keeps XComs for each try, and mapped and looped tasks in "regions".
HAS_LOOPS = tuple(int(part) for part in airflow.__version__.split(".")[:2]) >= (3, 4)
