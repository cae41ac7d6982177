"""What is wrong with a message, or with the process that should have sent it."""


class ProtocolError(Exception):
    """`subject` is the cache, count or group at fault. `log` is the end of the engine's stderr.

    It is no `MultikvError`, since a judge takes those for a backend's answers.
    """

    def __init__(self, subject: str, difference: str, rule: str, log: tuple[str, ...] = ()) -> None:
        super().__init__(subject, difference, rule, log)
        self.subject, self.difference, self.rule, self.log = subject, difference, rule, log

    def __str__(self) -> str:
        lines = [f"{self.subject}: {self.difference}", f"  {self.rule}"]
        return "\n".join([*lines, *(f"    {line}" for line in self.log)])
