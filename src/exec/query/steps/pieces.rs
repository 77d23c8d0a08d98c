//! Running steps for one piece of a table at a time, when all its rows don't fit in the budget.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::{Progress, gather_step};
use crate::error::Result;
use crate::exec::StatementRun;
use crate::exec::budget::{Budget, ROW_OVERHEAD};
use crate::exec::query::render::TablePiece;
use crate::plan::{Access, Cut};
use crate::sql::names::Effect;

/// A piece that doesn't fit is cut into this many. Each reads the other tables again, so there is a limit.
const PARTS: u32 = 4;
const MAX_PIECES: u32 = 1024;

/// What to do about a step that has gone past the budget.
#[derive(Clone, Copy)]
pub enum Remedy {
    Replan(Cut),
    SmallerPieces,
}

fn size(rows: &[Bytes]) -> usize {
    rows.iter().map(|row| row.len() + ROW_OVERHEAD).sum()
}

pub fn remedy(progress: &Progress<'_>, index: usize, budget: &Budget) -> Option<Remedy> {
    let (pipeline, route) = (progress.pipeline, progress.job.route);
    let may_run_again = route.access == Access::Reads && !route.has_effects() && !route.effects.has(Effect::MayAct);
    (may_run_again && budget.is_overspent()).then_some(())?;
    if let Some(steps) = &pipeline.pieces {
        return (steps.contains(&index) && progress.piece.of < MAX_PIECES).then_some(Remedy::SmallerPieces);
    }
    if pipeline.steps[..=index].iter().any(|step| step.cut == Some(Cut::Copies)) {
        return Some(Remedy::Replan(Cut::Copies));
    }
    let mut sizes: Vec<usize> = progress.rows.iter().map(|rows| size(rows)).collect();
    sizes[index] = budget.used().saturating_sub(sizes.iter().sum());
    let (_, largest) = sizes.into_iter().zip(&pipeline.steps).max_by_key(|(size, _)| *size)?;
    largest.cut.map(Remedy::Replan)
}

/// Leaves the last of the steps with its rows from all the pieces, and the others with none.
pub async fn run_pieces(
    run: &mut StatementRun<'_>,
    progress: &mut Progress<'_>,
    steps: RangeInclusive<usize>,
) -> Result<()> {
    let parts = |TablePiece { number, of }| {
        (0..PARTS).map(move |part| TablePiece { number: number + part * of, of: of * PARTS })
    };
    let (mut pending, mut rows): (Vec<TablePiece>, _) = (parts(TablePiece::default()).collect(), Vec::new());
    while let Some(piece) = pending.pop() {
        let (mut kept, room) = (progress.budget.used(), progress.budget.room());
        progress.piece = piece;
        for index in steps.clone() {
            match gather_step(run, progress, index).await {
                Ok((_, own)) => progress.rows[index] = own.into(),
                // Once the results have taken most of the room, ever smaller pieces would only put off the failure.
                Err(_) if progress.remedy.take().is_some() && room > kept / 8 => {
                    pending.extend(parts(piece));
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        kept += size(&progress.rows[*steps.end()]);
        rows.append(&mut progress.rows[*steps.end()]);
        progress.rows[steps.clone()].fill(Vec::new());
        progress.budget.refund(progress.budget.used() - kept);
    }
    progress.rows[*steps.end()] = rows;
    Ok(())
}
