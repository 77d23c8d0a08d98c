//! Running a step that writes or locks rows which an earlier step has chosen.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;

use super::{Progress, gather_step};
use crate::error::{Error, Result};
use crate::exec::run::StatementRun;
use crate::exec::run::attempt::missed_row;
use crate::exec::statement::prepared::count;
use crate::plan::{Chosen, Recount, RowLimit, SkippedCopies, Written, machines_of_step};
use crate::sql::command::Level;
use crate::sql::constant::Values;
use crate::wire::row;

/// Candidates beyond those that are wanted, for the ones that others have locked. Running out multiplies them.
const SPARE_CANDIDATES: u64 = 32;
const GROWTH: u64 = 8;
/// Postgres's own largest LIMIT.
const ALL: u64 = i64::MAX as u64;

/// How many rows a query with this limit locks: those that it returns, and those that its OFFSET passes.
fn wanted(limit: &RowLimit, values: &Values<'_>) -> Result<u64> {
    match (count(Some(&limit.limit), values), count(limit.offset.as_ref(), values)) {
        (Some(limit), Some(offset)) => Ok(ALL.min(limit.map_or(ALL, |rows| rows.saturating_add(offset.unwrap_or(0))))),
        _ => Err(Error::refusal(
            "across machines, FOR UPDATE and FOR SHARE need a whole number from zero up as LIMIT and OFFSET",
            "Give each as an integer.",
        )),
    }
}

impl Progress<'_> {
    /// Sets how many candidates each step is to give at first. A plan that is only explained locks them all.
    pub fn count_candidates(&mut self, has_spares: bool) -> Result<()> {
        for chosen in self.pipeline.steps.iter().filter_map(|step| step.chosen.as_ref()) {
            if let Some(limit) = &chosen.limit {
                let count = wanted(limit, &self.job.values)? + if has_spares { SPARE_CANDIDATES } else { 0 };
                self.candidates[limit.first..=chosen.step].fill(ALL.min(count));
            }
        }
        Ok(())
    }
}

/// Gives the rows of a locking step. It locks candidates in their order, never more at once than are still wanted.
pub async fn lock_first_rows(
    run: &mut StatementRun<'_>,
    progress: &mut Progress<'_>,
    index: usize,
    (chosen, limit): (&Chosen, &RowLimit),
) -> Result<Vec<Bytes>> {
    let (wanted, width) = (wanted(limit, &progress.job.values)?, progress.columns[chosen.step].len());
    let (mut is_locked, mut rows, mut found) = (HashMap::<Bytes, bool>::new(), Vec::new(), 0);
    loop {
        let candidates = std::mem::take(&mut progress.rows[chosen.step]);
        let is_untried = |own: &&Bytes| !is_locked.contains_key(*own) && !must_skip(run, progress, index, own);
        let untried: Vec<&Bytes> = candidates.iter().filter(is_untried).collect();
        let mut rest = untried.into_iter();
        while found < wanted && rest.len() > 0 {
            let next: Vec<&Bytes> = rest.by_ref().take((wanted - found) as usize).collect();
            progress.rows[chosen.step] =
                next.iter().filter(|own| !is_locked.contains_key(**own)).copied().cloned().collect();
            if !progress.rows[chosen.step].is_empty() {
                is_locked.extend(progress.rows[chosen.step].iter().map(|own| (own.clone(), false)));
                let (_, locked) = gather_step(run, progress, index).await?;
                is_locked.extend(locked.iter().map(|body| (row::prefix(body, width), true)));
                let count =
                    progress.rows[chosen.step].iter().filter(|own| is_locked[*own]).collect::<HashSet<_>>().len();
                check_chosen(run, progress, chosen, count as u64).await?;
                rows.extend(locked);
            }
            found += next.into_iter().filter(|own| is_locked[*own]).count() as u64;
        }
        let asked = progress.candidates[chosen.step];
        if found >= wanted || (candidates.len() as u64) < asked {
            return Ok(rows);
        }
        progress.candidates[limit.first..=chosen.step].fill(ALL.min(asked.saturating_mul(GROWTH)));
        for step in (limit.first..=chosen.step).filter(|step| progress.pipeline.order.contains(step)) {
            progress.rows[step] = gather_step(run, progress, step).await?.1.into();
        }
    }
}

/// Whether this locking step got the candidate in an earlier try, but not all of its copies.
pub fn must_skip(run: &StatementRun<'_>, progress: &Progress<'_>, index: usize, candidate: &Bytes) -> bool {
    run.attempt.as_ref().is_some_and(|attempt| attempt.skipped.contains(candidate))
        && progress.pipeline.steps.iter().flat_map(|step| &step.skips).any(|own| own.locked == index)
}

/// After a step has tried to lock copies, and got those with these keys. Only starting over frees a row that it got
/// on some machines.
pub fn check_copies(
    run: &mut StatementRun<'_>,
    progress: &Progress<'_>,
    index: usize,
    skips: &SkippedCopies,
) -> Result<()> {
    let all = &progress.pipeline.steps;
    let copies = machines_of_step(&all[index], &progress.job.values, &progress.job.context.snapshot.map).len();
    let mut counts: HashMap<Vec<Option<&[u8]>>, usize> = HashMap::new();
    progress.rows[index].iter().for_each(|body| *counts.entry(row::fields(body).collect()).or_default() += 1);
    let lacks_copy = |body: &&Bytes| {
        let key: Vec<_> = skips.key.iter().map(|&at| row::fields(body).nth(at).flatten()).collect();
        !key.contains(&None) && counts.get(&key).is_none_or(|&count| count < copies)
    };
    let width = all[skips.locked].chosen.as_ref().map_or(0, |chosen| progress.columns[chosen.step].len());
    let skipped: Vec<Bytes> =
        progress.rows[skips.locked].iter().filter(lacks_copy).map(|own| row::prefix(own, width)).collect();
    if skipped.is_empty() {
        return Ok(());
    }
    run.attempt.iter_mut().for_each(|attempt| attempt.skipped.extend(skipped.iter().cloned()));
    Err(missed_row())
}

/// After a miss, and before a write whose own effects would hide another: locks the chosen rows, and counts them.
pub async fn secure_chosen(run: &mut StatementRun<'_>, progress: &mut Progress<'_>, chosen: &Chosen) -> Result<()> {
    let sharers = progress.pipeline.steps.iter().filter_map(|step| step.chosen.as_ref());
    let recount = sharers.filter(|own| own.step == chosen.step).find_map(|own| own.recount);
    if let Some(Recount { step, written: Written::Unknown { lock }, .. }) = recount
        && run.attempt.as_ref().is_some_and(|attempt| attempt.misses > 0)
        && !std::mem::replace(&mut progress.is_secured[chosen.step], true)
    {
        gather_step(run, progress, lock).await?;
        count_again(run, progress, step, distinct(&progress.rows[chosen.step])).await?;
    }
    Ok(())
}

/// After a step has written or locked so many of its chosen rows. Fails so that the statement starts over if one
/// of the others can no longer be found.
pub async fn check_chosen(
    run: &mut StatementRun<'_>,
    progress: &mut Progress<'_>,
    chosen: &Chosen,
    taken: u64,
) -> Result<()> {
    let Some(Recount { step, earlier, written }) = chosen.recount else { return Ok(()) };
    let (rows, taken) = (&progress.rows[chosen.step], taken + earlier.map_or(0, |step| progress.counts[step]));
    let expected = if taken < rows.len() as u64 { distinct(rows) } else { 0 };
    match written {
        _ if taken >= expected || progress.is_secured[chosen.step] => Ok(()),
        // There the machine itself fails a write to a row that has changed.
        _ if run.level(progress.job.context) >= Level::RepeatableRead => Ok(()),
        Written::Stay => count_again(run, progress, step, expected).await,
        Written::Leave => count_again(run, progress, step, expected - taken).await,
        Written::Unknown { .. } => Err(missed_row()),
    }
}

async fn count_again(
    run: &mut StatementRun<'_>,
    progress: &mut Progress<'_>,
    step: usize,
    expected: u64,
) -> Result<()> {
    let number = |body: &Bytes| Some(u64::from_be_bytes(row::fields(body).next()??.try_into().ok()?));
    let present: u64 = gather_step(run, progress, step).await?.1.iter().filter_map(number).sum();
    if present < expected { Err(missed_row()) } else { Ok(()) }
}

/// A join can choose a row several times.
fn distinct(rows: &[Bytes]) -> u64 {
    rows.iter().collect::<HashSet<_>>().len() as u64
}
