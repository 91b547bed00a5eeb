from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """The answer to GET /metrics."""

    def __init__(self, text):
        self._samples = [s for f in text_string_to_metric_families(text) for s in f.samples]
        self.names = {sample.name for sample in self._samples}

    def sum(self, name, **labels):
        found = [s for s in self._samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(sample.value for sample in found)

    def by(self, label, name):
        """Leaves out what is 0."""
        values = {sample.labels[label] for sample in self._samples if sample.name == name}
        return {value: total for value in values if (total := self.sum(name, **{label: value}))}
