"""Plain English and Python, which almost any language model has been trained to predict.

The two definitions of Mamba-3's A differ by about 0.02 nats a byte in a small model. It takes
about this much text for that to stand out from the scatter between tokens.
"""

PASSAGES = (
    "A computer program is a sequence of instructions that a machine can execute. Most programs "
    "are written in a language that is easy for people to read, and are then translated into a "
    "form that the machine can use. If the translation is done before the program is run, the "
    "tool that does it is called a compiler. Otherwise it is called an interpreter. In either "
    "case, an error in the source of the program is reported with the name of the file and the "
    "number of the line in which it was found, so that the user can correct the error and run "
    "the program again.",
    "The function returns a new list that contains the items of the original sequence in "
    "ascending order. The optional argument specifies a function that is called with each item, "
    "and the values that it returns are used for the comparison. If two items have the same "
    "value, their order is not changed. An exception is raised if the items cannot be compared "
    "with each other. Note that the original sequence is not modified, so it is safe to use the "
    "same object in more than one thread at the same time.",
    "The population of a country is the number of people who live there at a given time. It is "
    "usually measured by a census, in which information is collected from every household on the "
    "same date. The results are used to decide where new schools and roads are needed, and how "
    "many members each region should have in the government. Because a census is expensive, it "
    "is not taken every year. In the years between, the population is estimated from the number "
    "of births and deaths, and from the number of people who have entered or left the country.",
    '''import os
import sys


class Reader:
    """Read the lines of a file, and return them as a list."""

    def __init__(self, filename, encoding=None):
        self.filename = filename
        self.encoding = encoding

    def __repr__(self):
        return "%s(%r)" % (self.__class__.__name__, self.filename)

    def read(self):
        if not os.path.exists(self.filename):
            raise ValueError("the file does not exist: %s" % self.filename)
        with open(self.filename, encoding=self.encoding) as file:
            return [line.strip() for line in file if line.strip()]
''',
    '''def parse_options(arguments, defaults=None):
    """Return a dictionary of the options, and a list of the other arguments."""
    options = {} if defaults is None else dict(defaults)
    remaining = []
    for argument in arguments:
        if not isinstance(argument, str):
            raise TypeError("expected a string, not %s" % type(argument).__name__)
        if argument.startswith("--"):
            # An option without a value is a flag.
            name, separator, value = argument[2:].partition("=")
            options[name] = value if separator else True
        else:
            remaining.append(argument)
    return options, remaining
''',
    '''class Cache(object):
    """A mapping that keeps only the most recently used items."""

    def __init__(self, max_size=100):
        self._items = {}
        self._max_size = max_size

    def __len__(self):
        return len(self._items)

    def get(self, key, default=None):
        try:
            value = self._items.pop(key)
        except KeyError:
            return default
        self._items[key] = value
        return value

    def set(self, key, value):
        self._items[key] = value
        while len(self._items) > self._max_size:
            del self._items[next(iter(self._items))]
''',
    '''def find_files(directory, suffix):
    """Yield the path of each file under the directory that has the given suffix."""
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        print("cannot list %s: %s" % (directory, error), file=sys.stderr)
        return
    for name in names:
        path = os.path.join(directory, name)
        if os.path.isdir(path):
            yield from find_files(path, suffix)
        elif name.endswith(suffix):
            yield path


if __name__ == "__main__":
    for path in find_files(sys.argv[1], ".txt"):
        print(path)
''',
)
