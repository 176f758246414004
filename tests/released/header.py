"""Finds what a later verbena.h has taken from an earlier one, or changed in it."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


class Header:
    def __init__(self, text: str) -> None:
        self.text = text
        code = re.sub(r"/\*.*?\*/", "", text, flags=re.S)
        macros = re.findall(r"#define (VB_\w+) +\(?-?\d", code)
        code = re.sub(r'^(#(.*\\\n)*.*|extern "C" \{)', "", code, flags=re.M)
        bodies = re.findall(r"typedef (enum|struct) (\w+) \{(.*?)\} \w+;", code, re.S)

        self.constants = macros + [
            name
            for kind, _, body in bodies
            if kind == "enum"
            for name in re.findall(r"(VB_\w+)[^,]*", body)
        ]
        self.enums = [name for kind, name, _ in bodies if kind == "enum"]
        # The type of each field, by struct.
        self.structs: dict[str, dict[str, str]] = {
            name: {field: of for of, field in re.findall(r"\s*([^;]*?)(\w+)(?:\[\w+\])?;", body)}
            for kind, name, body in bodies
            if kind == "struct"
        }
        # Functions, callback types and opaque types, by name.
        self.declarations = {
            re.findall(r"\w+(?=\)?\(|$)", text.strip())[0]: text.strip()
            for text in re.sub(r"typedef \w+ \w+ \{.*?\} \w+;", "", code, flags=re.S).split(";")
            if "vb_" in text
        }
        self.functions = {
            name for name, text in self.declarations.items() if not text.startswith("typedef")
        }

    def field_expressions(self) -> list[str]:
        return [f"offsetof({s}, {field})" for s, fields in self.structs.items() for field in fields]

    def evaluate(self, expressions: list[str], prelude: str = "") -> dict[str, float]:
        """Has the compiler work the expressions out under this header."""
        prints = "".join(f'printf("%.17g\\n", (double)({each}));\n' for each in expressions)
        source = f"{self.text}\n#include <stdio.h>\n{prelude}\nint main(void) {{\n{prints}}}\n"
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "probe"
            command = ["cc", "-std=gnu11", "-Werror", "-x", "c", "-", "-o", str(program)]
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
            values = subprocess.check_output([program], text=True).split()
        return dict(zip(expressions, map(float, values), strict=True))


def breaks(old: Header, new: Header) -> Iterator[str]:
    # C lets a name be declared again only with the same type. Its use shows that it is still there.
    again = "".join(
        f"extern __typeof__({name}) *uses_{name};\n{text};\n"
        for name, text in old.declarations.items()
    )
    fixed = old.constants + old.field_expressions() + [f"sizeof({name})" for name in old.enums]
    fixed += [f"!!((vb_opts)VB_OPTS_INIT).{field}" for field in old.structs["vb_opts"]]
    fixed.append("((vb_opts)VB_OPTS_INIT).premul_factor")
    for struct, fields in old.structs.items():
        for field, of in fields.items():
            fixed.append(
                f"__builtin_types_compatible_p(__typeof__((({struct} *)0)->{field}), {of})"
            )
        if next(iter(fields)) != "size":
            fixed.append(f"sizeof({struct})")

    before = old.evaluate(fixed + [f"sizeof({struct})" for struct in old.structs], again)
    try:
        after = new.evaluate(fixed + new.field_expressions(), again)
    except subprocess.CalledProcessError as error:
        yield error.stderr
        return
    for each in fixed:
        if before[each] != after[each]:
            yield f"{each} was {before[each]:g}, and is {after[each]:g}"
    # An old caller's size covers the padding at its struct's end, which it leaves undefined.
    for struct, fields in old.structs.items():
        for field in new.structs[struct].keys() - fields.keys():
            if after[f"offsetof({struct}, {field})"] < before[f"sizeof({struct})"]:
                yield f"{struct}.{field} lies inside the earlier struct"
