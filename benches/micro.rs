//! The steps of a query that need no server: lexing, routing, hashing, counting, splitting COPY data and merging.
//!
//!     cargo bench --bench micro [-- FILTER]

// The crate keeps these modules private, so they are compiled again here, where only a part of each is used.
#![allow(dead_code, unused_imports)]

#[path = "../src/activity/mod.rs"]
mod activity;
#[path = "../src/error.rs"]
mod error;
#[path = "../src/merge/mod.rs"]
mod merge;
#[path = "../src/placement/mod.rs"]
mod placement;
#[path = "../src/plan/mod.rs"]
mod plan;
#[path = "../src/sql/mod.rs"]
mod sql;
#[path = "../src/wire/mod.rs"]
mod wire;

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use merge::{Comparable, KWay, SortKey};
use placement::schema::Schema;
use placement::{Key, KeyKind, MachineSet, ShardMap};
use sql::constant::Values;
use sql::names::Names;
use sql::shape::Shape;
use sql::text::Text;
use wire::copy::{Dialect, Format, KeyField, Piece, Splitter};

const QUERY: &str = "SELECT id, total FROM orders WHERE customer_id = 424242 AND status = 'open' ORDER BY id LIMIT 10";
const SCHEMA: &str = r#"{"relations": [{"schema": "public", "name": "orders", "placement": {"sharded": {"key": [1], "scheme": {"kinds": ["integer"]}}}, "columns": [
    {"name": "id", "type_oid": 20}, {"name": "customer_id", "type_oid": 20, "key_kind": "integer"},
    {"name": "status", "type_oid": 25}, {"name": "total", "type_oid": 1700}]}]}"#;
const ROWS: usize = 10_000;

fn keyed(criterion: &mut Criterion) {
    let (schema, path) = (Schema::new(serde_json::from_str(SCHEMA).unwrap(), Arc::default()), ["public".to_owned()]);
    let plan = || {
        plan::route(
            &Text::new(black_box(QUERY), true),
            Names { schema: &schema, path: &path, temporary: &[], fired_apart: None },
            500,
        )
    };
    let (route, map, mut shape) = (plan().unwrap(), ShardMap::even(4).unwrap(), Shape::default());
    criterion.bench_function("lex", |bencher| bencher.iter(|| shape.scan(1, black_box(QUERY).as_bytes(), true)));
    shape.scan(1, QUERY.as_bytes(), true);
    let arguments = Default::default();
    let values = Values {
        sql: QUERY.as_bytes(),
        literals: &shape.literals,
        standard_strings: true,
        arguments: &arguments,
        types: &[],
    };
    assert_eq!(route.machines(&values, &map).len(), 1);
    criterion.bench_function("route/cached", |bencher| bencher.iter(|| route.machines(black_box(&values), &map)));
    criterion.bench_function("route/afresh", |bencher| bencher.iter(plan));
    for (name, key) in [("integer", Key::Integer(424_242)), ("text", Key::Text(b"ann@example.org"[..].into()))] {
        criterion.bench_function(&format!("hash/{name}"), |bencher| bencher.iter(|| black_box(&key).shard()));
    }

    // Every key is new, which is the most work.
    let (mut totals, shape, mut key) = (activity::Totals::default(), activity::Shape::new(QUERY.into(), None), 0);
    criterion.bench_function("count", |bencher| {
        bencher.iter(|| {
            let (start, strategy, machines) = (Instant::now(), activity::Strategy::Direct, MachineSet::only(1));
            key += 1;
            let (shape, key) =
                (Arc::clone(&shape), Some(activity::KeyName::Integer(key, placement::Key::Integer(key).shard())));
            totals.add(activity::Event { shape, strategy, machines, key, time: start.elapsed(), has_failed: false });
        });
    });
}

fn rows(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rows");
    group.throughput(Throughput::Elements(ROWS as u64));
    for (name, format) in [("copy/text", Format::Text), ("copy/csv", Format::Csv)] {
        let row = |id| {
            if format == Format::Csv { format!("{id},{id},\"{id:064}\"\n") } else { format!("{id}\t{id}\t{id:064}\n") }
        };
        let data: String = (0..ROWS).map(row).collect();
        let split = || {
            let key = KeyField { position: 1, force_not_null: false, force_null: false };
            let mut splitter = Splitter::new(Dialect::new(format), key, 1 << 20);
            let mut read_key = |piece: Piece<'_>| {
                if let Piece::Row(row) = piece {
                    black_box(KeyKind::Integer.read_text(row.key.unwrap()));
                }
                Ok(())
            };
            data.as_bytes().chunks(8192).for_each(|chunk| splitter.feed(chunk, &mut read_key).unwrap());
        };
        group.bench_function(name, |bencher| bencher.iter(split));
    }
    for sources in [4, 32] {
        let row = |id: usize| {
            let mut body = BytesMut::new();
            wire::row::put_row(&mut body, [Some(&[b'x'; 64][..]), Some(&id.to_be_bytes())]);
            body.freeze()
        };
        let all: Vec<_> = (0..ROWS).map(row).collect();
        let merge = || {
            let key = SortKey { column: 1, kind: Comparable::Signed, descending: false, nulls_first: false };
            let mut heap = KWay::new(sources, vec![key]);
            (0..sources).for_each(|source| heap.push(source, all[source].clone()).unwrap());
            for next in &all[sources..] {
                let (source, _) = heap.pop().unwrap();
                heap.push(source, next.clone()).unwrap();
            }
        };
        group.bench_function(format!("merge/{sources}"), |bencher| bencher.iter(merge));
    }
}

criterion_group! {
    name = steps;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = keyed, rows
}
criterion_main!(steps);
