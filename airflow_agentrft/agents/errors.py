"""The errors that leave an episode without a score. A model that plays badly raises none: it scores low."""

from airflow_agentrft.errors import AgentRFTError


class EpisodeError(AgentRFTError):
    """The episode has no score, because something other than the model's play went wrong."""


class SandboxError(EpisodeError):
    """The sandbox could not be reached, refused a call, or gave a reply outside the protocol."""


class InstanceExpiredError(SandboxError):
    """The sandbox no longer has the instance: it sat idle too long, or the server restarted."""


class ActionRejectedError(SandboxError):
    """The environment refused the model's turn as invalid."""


class ModelError(EpisodeError):
    """The model gave no usable reply."""


class ConversationTooLongError(ModelError):
    """The conversation has outgrown the model's context."""


class EpisodeCancelledError(EpisodeError):
    """The caller is shutting down."""


class TooManyBrokenEpisodesError(AgentRFTError):
    """So many episodes broke that the scores of the rest would mislead."""
