"""SageMaker's calls about tags. They work on any resource that was given to `Account.tag`."""

from airflow_agentrft.local.service.account import Api, operation
from airflow_agentrft.local.service.http.paging import page
from airflow_agentrft.local.service.http.wire import Json


class Tags(Api):
    @operation("sagemaker")
    def add_tags(self, params: Json) -> Json:
        self.account.tag_list(params["ResourceArn"])
        self.account.tag(params["ResourceArn"], params["Tags"])
        return {"Tags": params["Tags"]}

    @operation("sagemaker")
    def list_tags(self, params: Json) -> Json:
        tags, token = page(self.account.tag_list(params["ResourceArn"]), lambda tag: (tag["Key"],), params, size=50)
        return {"Tags": tags, **token}

    @operation("sagemaker")
    def delete_tags(self, params: Json) -> Json:
        self.account.tag_list(params["ResourceArn"])
        for key in params["TagKeys"]:
            self.account.tags[params["ResourceArn"]].pop(key, None)
        return {}
