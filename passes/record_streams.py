from .base import Pass


class RecordStreams(Pass):
    def rewrite(self, graph, stage):
        return ()
