"""What the estimators share: a client that is never copied, and the columns that fit saw."""

from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from instep._base.errors import InputError
from instep.dask._blocks.table import BlockSchema, Table


class DaskEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    client: Any

    def __sklearn_clone__(self) -> Self:
        twin = BaseEstimator.__sklearn_clone__(copy(self))  # A copy has no client.
        return twin.set_params(client=self.client)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "client": None}
        if hasattr(state.get("labels_"), "dask"):
            del state["labels_"]  # a recipe over the training data, which lives on the cluster
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _remember(self, schema: BlockSchema) -> None:
        self.n_features_in_ = schema.width
        if schema.names is None:
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = np.array(schema.names, dtype=object)

    def _like_training_data(self, X: Any) -> Table:
        check_is_fitted(self)
        table = Table(X, getattr(self, "feature_names_in_", None))
        if table.schema.width != self.n_features_in_:
            raise InputError(
                f"X has {table.schema.width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass the columns that fit saw."
            )
        return table
