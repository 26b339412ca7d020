"""The part of Inductor's module that is worth reading: its kernels, and the calls to them."""

import ast
import re
import textwrap

_HOUSEKEEPING = re.compile(r"\s*(del |assert_(size_stride|alignment)\(|args\.clear\(\))")


def trimmed(module: str) -> str:
    try:
        tree = ast.parse(module)
    except SyntaxError:
        return module
    parts = [kernel for statement in tree.body if (kernel := _kernel(statement))]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "call":
            lines = ast.unparse(node).splitlines()
            parts.append("\n".join(line for line in lines if not _HOUSEKEEPING.match(line)))
    return "\n\n".join(parts) or module


def _kernel(statement: ast.stmt) -> str | None:
    match statement:
        # torch 2.16 defines Triton's kernels in the module itself, and earlier ones in strings.
        case ast.FunctionDef(decorator_list=[*_, ast.Attribute(ast.Name("triton"), "jit")]):
            del statement.decorator_list[:-1]
            return ast.unparse(statement)
        case ast.Assign(
            [ast.Name(name)],
            ast.Call(
                ast.Attribute(ast.Name("async_compile"), language), [_, ast.Constant(str(code))]
            ),
        ):
            if language == "triton":
                return code[max(code.rfind("@triton.jit"), 0) :].strip()
            body = re.sub(r"(?m)^#include .*\n", "", code)
            return f"// {name}\n{textwrap.dedent(body).strip()}"
    return None
