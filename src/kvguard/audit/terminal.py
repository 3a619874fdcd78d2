"""A report as a table. Every cell is `Text`, so the server's words are never read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvguard.audit.findings import Report, Verdict
from kvguard.audit.routing import CHECK as ROUTING

_STYLES = {
    Verdict.LEAK: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.ISOLATED: "bold green",
    Verdict.SKIPPED: "dim",
}


def print_report(report: Report, console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Check", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    table.add_column("Evidence", overflow="fold")
    unserved = []
    for finding in report.findings:
        seen = finding.measurement
        if finding.verdict is Verdict.SKIPPED and not seen and not finding.advice:
            unserved.append(finding.check)
            continue
        evidence = Text(finding.evidence)
        if seen and finding.check.startswith(ROUTING):
            evidence.append(f"\nAUC: {seen.cross}", "dim")
        elif seen:
            evidence.append(f"\n{seen.trials} trials. AUC: A {seen.control}, B {seen.cross}", "dim")
        if finding.advice:
            evidence.append(f"\nTo settle it: {finding.advice}", "yellow")
        table.add_row(Text(finding.check), Text(finding.verdict, _STYLES[finding.verdict]), evidence)
    console.print(table)
    if unserved:
        console.print(Text(f"Not served or not asked for, so not checked: {', '.join(unserved)}.", "dim"))
    for server in report.servers:
        console.print(Text(str(server), "dim"))
    run = f"{report.requests:,} requests in {report.seconds:.0f} s from {report.started}"
    console.print(Text(f"{run}, by kvguard {report.kvguard}.", "dim"))
    console.print(
        Text.assemble("Verdict: ", (report.verdict, _STYLES[report.verdict]), f". {report.summary}")
    )
