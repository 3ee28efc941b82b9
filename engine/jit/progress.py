"""Logs how far compiling has got. A start that finds the machine code on disk logs nothing."""

import logging

log = logging.getLogger(__name__)

_expected: set[object] = set()
_begun: set[object] = set()


def expect(function: object) -> None:
    _expected.add(function)


def report_compiling(function: object) -> None:
    if not _begun:
        log.info("Compiling for this CPU. That can take a minute, and later starts skip it")
    _begun.add(function)
    log.debug("Compiling function %d of about %d", len(_begun), len(_expected))
