"""SageMaker's calls about MLflow: two apps and one tracking server, which all live in the one local server."""

import secrets

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.errors import not_found
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.mlflow_server import APP, OTHER_APP, TRACKING_SERVER, WORKSPACES

_VERSION = "3.10.1"


class MlflowApps(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self._common = {"CreationTime": account.now(), "LastModifiedTime": account.now(), "MlflowVersion": _VERSION}

    def workspace(self, arn: str) -> str | None:
        return WORKSPACES.get(arn.removeprefix(self.account.arn(""))) if arn.startswith("arn:") else None

    @operation("sagemaker", rate=1)
    def list_mlflow_apps(self, params: Json) -> Json:
        apps = [self.describe_mlflow_app({"Arn": self.account.arn(app)}) for app in (APP, OTHER_APP)]
        filters = [key for key in ("Status", "AccountDefaultStatus") if key in params]
        kept = [app for app in apps if all(app[key] == params[key] for key in filters)]
        return page_of_summaries([] if "DefaultForDomainId" in params else kept, params, "Summaries", "Name")

    @operation("sagemaker", rate=1)
    def describe_mlflow_app(self, params: Json) -> Json:
        arn = params["Arn"]
        if self.workspace(arn) is None:
            raise not_found(f"MLflow app {arn} does not exist.")
        default = "ENABLED" if arn.endswith(APP) else "DISABLED"
        state = {"Arn": arn, "Name": arn.rpartition("/")[2], "Status": "Created", "AccountDefaultStatus": default}
        return self._common | state

    @operation("sagemaker")
    def create_presigned_mlflow_app_url(self, params: Json) -> Json:
        return self._presign(self.describe_mlflow_app(params)["Arn"])

    @operation("sagemaker")
    def list_mlflow_tracking_servers(self, params: Json) -> Json:
        server = self.describe_mlflow_tracking_server({"TrackingServerName": TRACKING_SERVER.partition("/")[2]})
        return page_of_summaries([server], params, "TrackingServerSummaries", "TrackingServerName")

    @operation("sagemaker")
    def describe_mlflow_tracking_server(self, params: Json) -> Json:
        arn = self.account.arn(f"mlflow-tracking-server/{params['TrackingServerName']}")
        if self.workspace(arn) is None:
            raise not_found(f"Tracking server {arn} does not exist.")
        state = {"TrackingServerArn": arn, "TrackingServerStatus": "Created", "IsActive": "Active"}
        return self._common | state | {"TrackingServerName": params["TrackingServerName"]}

    @operation("sagemaker")
    def create_presigned_mlflow_tracking_server_url(self, params: Json) -> Json:
        return self._presign(self.describe_mlflow_tracking_server(params)["TrackingServerArn"])

    def _presign(self, arn: str) -> Json:
        # The token is for show, so that tests can check that it is fresh and never stored. The UI asks for no login.
        base = self.account.cloud.mlflow.url or f"{self.account.cloud.url}/_mlflow"
        return {"AuthorizedUrl": f"{base}/?workspace={self.workspace(arn)}&authToken={secrets.token_urlsafe(24)}"}
