"""Which sites contribute to a round."""

from collections.abc import Collection, Sequence

from oncofed_common.study import Study
from oncofed_server.progress import Progress


def invite(
    study: Study, progress: Progress, joined: Sequence[str], present: Collection[str]
) -> list[str]:
    """All sites, but for suspects and as `sites_per_round` asks, while a quorum remains."""
    spare = max(len(set(joined) & set(present)) - study.threshold, 0)
    suspects = progress.suspects if progress.round <= progress.suspects_until else []
    left_out = [site for site in suspects if site in present][:spare]
    invited = [site for site in joined if site not in left_out]
    available = [site for site in invited if site in present]
    wanted = max(study.settings.sites_per_round or len(available), study.threshold)
    if wanted < len(available):
        return [available[(progress.round * wanted + i) % len(available)] for i in range(wanted)]
    return invited


def next_suspects(suspects: Sequence[str], tried: Collection[str], study: Study) -> list[str]:
    """As many as a round can do without, starting with those that it has not yet done without."""
    return sorted(suspects, key=tried.__contains__)[: len(study.roster) - study.threshold]
