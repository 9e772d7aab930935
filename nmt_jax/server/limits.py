"""What a request may ask for, and how it is refused."""

MOST_TEXT_BYTES = 1_000_000  # In the body of a request to /translate,
MOST_FILE_BYTES = 5_000_000  # and in that of one to /translate_file.
MOST_TEXTS = 1000
MOST_LINE_CHARACTERS = 20_000
MOST_TERMS = 1000
MOST_REQUESTS, MOST_QUEUED_BYTES = 128, 20_000_000  # That are accepted and not yet answered.
UPLOAD_SECONDS = 60


class Refusal(Exception):
    """Its message goes to the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise Refusal(413, f"{what} at most {most:,}.")
