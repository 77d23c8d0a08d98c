//! Rows of a COPY that wait for home to work out their keys: from a default, or from a time in the session's style.

use bytes::{Bytes, BytesMut};

use super::dealer::{Dealer, Failure, Share, put_line};
use super::times::{widened, with_one_time};
use super::{end_copy, start_copy};
use crate::error::{Error, Result, code};
use crate::exec::run::StatementRun;
use crate::placement::KeyValue;
use crate::plan;
use crate::sql::copy::Copy;
use crate::wire::array::ArrayBuilder;
use crate::wire::copy::Row;
use crate::wire::request::Value;
use crate::wire::response::Tag;
use crate::wire::{oid, row};

#[derive(Default)]
pub struct Segment {
    pub preamble: BytesMut,
    rows: Vec<Waiting>,
    pub size: usize,
}

struct Waiting {
    bytes: Bytes,
    line: u64,
    lines: u32,
    /// What it gives for each column of the key.
    fields: Vec<Option<Vec<u8>>>,
}

impl Segment {
    pub fn add(&mut self, row: &Row<'_>, dealer: &Dealer<'_>) {
        let fields = (0..dealer.key.len()).map(|part| dealer.field(part, row)).collect();
        self.size += row.bytes.len() + 128;
        self.rows.push(Waiting { bytes: Bytes::copy_from_slice(row.bytes), line: row.line, lines: row.lines, fields });
    }
}

/// In binary, the values of one column of the key that the proxy can't read from the rows.
async fn work_out(
    run: &mut StatementRun<'_>,
    part: usize,
    rows: &[Waiting],
    dealer: &Dealer<'_>,
) -> Result<Vec<Bytes>> {
    let (column, kind) = (dealer.key[part], dealer.scheme.kinds[part]);
    let own_type = dealer.context.snapshot.schema.type_of(dealer.table.columns[column].type_oid);
    if dealer.fields[part].is_none() {
        let default = with_one_time(&plan::default_sql(dealer.table, column), dealer.context);
        let type_name = own_type.map_or(kind.type_name(), |known| &known.name);
        let sql = format!("SELECT CAST({default} AS {type_name}) FROM pg_catalog.generate_series(1, {})", rows.len());
        run.txn.conn(run.home())?.call(&sql, &[], true);
    } else if kind.is_time() && !dealer.is_binary() {
        let mut texts = ArrayBuilder::new(oid::TEXT);
        let given = rows.iter().map(|row| row.fields[part].as_deref());
        given.filter(|&text| dealer.read(kind, text) == KeyValue::Unknown).for_each(|text| texts.push(text));
        let sql = format!("SELECT CAST(pg_catalog.unnest($1::pg_catalog.text[]) AS {})", kind.type_name());
        run.txn.conn(run.home())?.call(&sql, &[Value { bytes: Some(&texts.finish()), binary: true }], true);
    } else {
        return Ok(Vec::new());
    }
    Ok(run.replies(run.only_home()).await?.pop().unwrap_or_default().rows)
}

/// Copies the waiting rows, with the columns of the key added that they lack. `sql` is the client's statement.
pub async fn copy_segment(
    run: &mut StatementRun<'_>,
    (sql, copy): (&[u8], &Copy),
    segment: &mut Segment,
    dealer: &mut Dealer<'_>,
    failure: Option<Failure>,
) -> Result<Tag> {
    let (table, scheme, all) = (dealer.table, dealer.scheme, dealer.context.snapshot.map.machines());
    let mut answers = Vec::new();
    for part in 0..dealer.key.len() {
        answers.push(work_out(run, part, &segment.rows, dealer).await?);
    }
    let lacking = dealer.key.iter().zip(&dealer.fields).filter(|(_, field)| field.is_none());
    let added: Vec<&String> = lacking.map(|(&column, _)| &table.columns[column].name).collect();
    let wider = widened(copy, table, added.iter().copied().chain(dealer.added.iter().map(|(name, _)| name)));
    start_copy(run, all, if added.len() + dealer.added.len() == 0 { sql } else { wider.as_bytes() }, false).await?;
    dealer.shares.fill_with(Share::default);
    let mut wide = BytesMut::new();
    if !segment.preamble.is_empty() {
        let names = added.iter().filter(|_| !dealer.is_binary()).map(|name| name.as_bytes());
        put_line(&dealer.dialect, &segment.preamble, names, &mut wide);
        dealer.preamble(&wide);
    }
    let mut answers: Vec<_> =
        answers.iter().map(|rows| rows.iter().map(|body| row::fields(body).next().flatten())).collect();
    segment.size = 0;
    for Waiting { bytes, line, lines, fields } in segment.rows.drain(..) {
        let (mut key, mut defaults) = (Vec::new(), Vec::new());
        for (part, (&kind, given)) in scheme.kinds.iter().zip(&fields).enumerate() {
            let mut value = dealer.read(kind, given.as_deref());
            if dealer.fields[part].is_none() {
                let binary = answers[part].next().flatten();
                let Some((binary, own)) = binary.and_then(|binary| Some((binary, kind.read_binary(binary).known()?)))
                else {
                    let column = &table.columns[dealer.key[part]].name;
                    let message = format!(
                        "null value in column \"{column}\" of relation \"{}\" violates not-null constraint",
                        table.name
                    );
                    return Err(Error::new(code::NOT_NULL_VIOLATION, message).hint("Every row needs its shard key."));
                };
                defaults.push(if dealer.is_binary() { binary.to_vec() } else { own.to_string().into_bytes() });
                value = KeyValue::Key(own);
            } else if value == KeyValue::Unknown {
                value = answers[part].next().flatten().map_or(value, |binary| kind.read_binary(binary));
            }
            key.push(value);
        }
        wide.clear();
        put_line(&dealer.dialect, &bytes, defaults.iter().map(Vec::as_slice), &mut wide);
        dealer.deal(&Row { bytes: &wide, content: 0, key: None, line, lines }, scheme.shard_of_row(key));
    }
    end_copy(run, all, dealer, failure).await
}
