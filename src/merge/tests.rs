use bytes::{Bytes, BytesMut};

use super::*;
use crate::error::code;
use crate::wire::oid;
use crate::wire::row::put_row;

type Value = Option<Vec<u8>>;

fn row(values: &[Value]) -> Bytes {
    let mut body = BytesMut::new();
    put_row(&mut body, values.iter().map(Option::as_deref));
    body.freeze()
}

fn int(value: i64) -> Value {
    Some(value.to_be_bytes().into())
}

fn text(value: &str) -> Value {
    Some(value.into())
}

/// What Postgres sends in binary for a numeric written like this.
fn numeric(written: &str) -> Value {
    let words = match written {
        "NaN" => vec![0, 0, 0xc000, 0],
        "Infinity" => vec![0, 0, 0xd000, 32],
        "-Infinity" => vec![0, 0, 0xf000, 32],
        _ => {
            let magnitude = written.trim_start_matches('-');
            let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
            let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
            let padded = format!("{whole:0>before$}{fraction:0<after$}");
            let all = (0..padded.len()).step_by(4).map(|at| padded[at..at + 4].parse().unwrap());
            let mut digits: Vec<u16> = all.skip_while(|&digit| digit == 0).collect();
            let weight = if digits.is_empty() { 0 } else { digits.len() as i16 - 1 - after as i16 / 4 };
            while digits.pop_if(|digit| *digit == 0).is_some() {}
            let sign = if magnitude == written { 0 } else { 0x4000 };
            [vec![digits.len() as u16, weight as u16, sign, fraction.len() as u16], digits].concat()
        }
    };
    Some(words.into_iter().flat_map(u16::to_be_bytes).collect())
}

fn ascending(column: usize, type_oid: u32) -> SortKey {
    SortKey { column, kind: Comparable::of(type_oid).unwrap(), descending: false, nulls_first: false }
}

/// `ranks` are in ascending order, and the values within one are equal.
fn assert_order<T>(type_oid: u32, ranks: &[&[T]], binary: impl Fn(&T) -> Value) {
    for (descending, nulls_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let keys = [SortKey { descending, nulls_first, ..ascending(0, type_oid) }, ascending(1, oid::INT8)];
        let mut values = vec![(if nulls_first { i64::MIN } else { i64::MAX }, None)];
        for (rank, equals) in (0..).zip(ranks) {
            values.extend(equals.iter().map(|value| (if descending { -rank } else { rank }, binary(value))));
        }
        let mut encoded = Vec::new();
        for (rank, value) in values {
            for tail in [i64::MIN, i64::MAX] {
                let mut key = Vec::new();
                encode_key(&row(&[value.clone(), int(tail)]), &keys, &mut key).unwrap();
                encoded.push(((rank, tail), key));
            }
        }
        for (a, a_key) in &encoded {
            for (b, b_key) in &encoded {
                assert_eq!(a_key.cmp(b_key), a.cmp(b), "type {type_oid}: {a:?} and {b:?}");
            }
        }
    }
}

#[test]
fn orders_integers_and_floats() {
    assert_order(oid::INT2, &[&[i16::MIN], &[-1], &[0], &[255], &[256]], |n| Some(n.to_be_bytes().into()));
    assert_order(oid::OID, &[&[0], &[1 << 31], &[u32::MAX]], |n| Some(n.to_be_bytes().into()));
    let infinity = f32::INFINITY;
    let floats: &[&[f32]] =
        &[&[-infinity], &[-2.0], &[-1e-40], &[-0.0, 0.0], &[1.5], &[infinity], &[f32::NAN, -f32::NAN]];
    assert_order(oid::FLOAT4, floats, |n| Some(n.to_be_bytes().into()));
    assert_order(oid::FLOAT8, floats, |&n| Some(f64::from(n).to_be_bytes().into()));
}

#[test]
fn orders_numerics() {
    let ranks = "-Infinity -10000 -1.00001 -1=-1.0 -0.00001 0=0.000 0.00001 0.5 1=1.0=1.00000 1.00000001 9999 10000 Infinity NaN";
    let ranks: Vec<Vec<_>> = ranks.split(' ').map(|equals| equals.split('=').collect()).collect();
    assert_order(oid::NUMERIC, &ranks.iter().map(Vec::as_slice).collect::<Vec<_>>(), |written| numeric(written));
}

#[test]
fn orders_intervals_by_their_span() {
    const HOUR: i64 = 3_600_000_000;
    let ranks: &[&[(i32, i32, i64)]] = &[
        &[(i32::MIN, i32::MIN, i64::MIN)],
        &[(0, -1, 0), (0, 0, -24 * HOUR), (-1, 29, 0)],
        &[(0, 29, 0)],
        &[(1, 0, 0), (0, 30, 0), (0, 31, -24 * HOUR)],
        &[(i32::MAX, i32::MAX, i64::MAX)],
    ];
    assert_order(oid::INTERVAL, ranks, |(months, days, time)| {
        Some([&time.to_be_bytes()[..], &days.to_be_bytes(), &months.to_be_bytes()].concat())
    });
}

#[test]
fn orders_strings_bytewise() {
    assert_order(oid::BYTEA, &[&[""], &["\0"], &["\0\0"], &["\0\x01"], &["a"], &["a\0"], &["a "], &["é"]], |s| {
        text(s)
    });
    assert_order(oid::BPCHAR, &[&["", " "], &[" a"], &["a", "a  "], &["a\t"]], |s| text(s));
}

#[test]
fn rejects_malformed_rows() {
    let cases = [(oid::INT8, ""), (oid::FLOAT8, "abc"), (oid::INTERVAL, "abc"), (oid::NUMERIC, "\0\x01\0\0\0\0\0\0")];
    for (type_oid, value) in cases {
        assert!(encode_key(&row(&[text(value)]), &[ascending(0, type_oid)], &mut Vec::new()).is_err());
    }
    assert!(encode_key(&row(&[]), &[ascending(0, oid::TEXT)], &mut Vec::new()).is_err());
}

#[test]
fn merges_sorted_sources() {
    let mut sources = [vec![2, 2, 9], vec![], vec![-1, 2, 3]].map(|values| values.into_iter().map(|n| row(&[int(n)])));
    let mut merge = KWay::new(sources.len(), vec![ascending(0, oid::INT8)]);
    for source in [2, 0] {
        merge.push(source, sources[source].next().unwrap()).unwrap();
    }
    assert!(merge.push(0, row(&[int(0)])).is_err());
    let (mut popped, mut keys) = (Vec::new(), Vec::new());
    while let Some((source, body)) = merge.pop() {
        if let Some(next) = sources[source].next() {
            merge.push(source, next).unwrap();
        }
        popped.push((source, body));
        keys.push(merge.last_key().to_vec());
    }
    assert_eq!(popped, [(2, -1), (0, 2), (0, 2), (2, 2), (2, 3), (0, 9)].map(|(source, n)| (source, row(&[int(n)]))));
    keys.dedup();
    assert_eq!(keys.len(), 4);
}

fn combine(combine: Combine, binary: bool, rows: &[Bytes]) -> Result<Value> {
    let mut groups = Groups::new(Vec::new(), vec![(combine, binary)]);
    rows.iter().try_for_each(|row| groups.add(row))?;
    Ok(field(&groups.finish(&[])?[0], 0)?.map(Vec::from))
}

fn assert_numeric(how: &Combine, rows: &[Bytes], expected: &str) {
    assert_eq!(String::from_utf8(combine(how.clone(), false, rows).unwrap().unwrap()).unwrap(), expected);
    assert_eq!(combine(how.clone(), true, rows).unwrap(), numeric(expected), "{expected}");
}

#[test]
fn adds_numerics_exactly() {
    let nines = "9".repeat(38);
    for (parts, expected) in [
        ("1.5 2.250 -10000", "-9996.250"),
        ("0.10 -0.1", "0.00"),
        ("0.00001 0.00002", "0.00003"),
        (&format!("{nines} {nines} 0.5 -{nines} -{nines}"), "0.5"),
        (&format!("{nines}{nines} 1"), &format!("1{}", "0".repeat(76))),
        ("1 Infinity Infinity", "Infinity"),
        ("-Infinity 1.5", "-Infinity"),
        ("Infinity -Infinity", "NaN"),
        ("NaN Infinity", "NaN"),
    ] {
        let rows: Vec<_> = parts.split(' ').map(numeric).chain([None]).map(|part| row(&[part])).collect();
        assert_numeric(&Combine::Sum { column: 0, type_oid: oid::NUMERIC }, &rows, expected);
    }
}

#[test]
fn averages_with_the_scale_that_postgres_picks() {
    for (sum, count, expected) in [
        ("3", 2, "1.5000000000000000"),
        ("2", 2, "1.00000000000000000000"),
        ("-2", 3, "-0.66666666666666666667"),
        ("0", 5, "0.00000000000000000000"),
        ("2001000", 2000, "1000.5000000000000000"),
        ("0.00001", 3, "0.000003333333333333333333"),
        ("-100000000000000000000001", 2, "-50000000000000000000001"),
        ("Infinity", 2, "Infinity"),
    ] {
        let rows = [row(&[None, int(0)]), row(&[numeric(sum), int(count)])];
        assert_numeric(&Combine::Avg { sum: 0, sum_type_oid: oid::NUMERIC, count: 1 }, &rows, expected);
    }
    let of_integers = Combine::Avg { sum: 0, sum_type_oid: oid::INT8, count: 1 };
    assert_numeric(&of_integers, &[row(&[int(1), int(1)]), row(&[int(9), int(3)])], "2.5000000000000000");
    assert_eq!(combine(of_integers, false, &[row(&[None, int(0)])]), Ok(None));
}

#[test]
fn a_sum_of_integers_overflows_only_if_its_result_does() {
    let sum = |parts: &[i64]| {
        let rows: Vec<_> = parts.iter().map(|&part| row(&[int(part)])).collect();
        combine(Combine::Sum { column: 0, type_oid: oid::INT8 }, true, &rows)
    };
    assert_eq!(sum(&[i64::MAX, 1, -2]), Ok(int(i64::MAX - 1)));
    assert_eq!(sum(&[i64::MAX, 1]).unwrap_err().code(), code::OUT_OF_RANGE);
}

#[test]
fn groups_and_sorts() {
    let extreme = |greatest| Combine::Extreme { shown: 3, compared: 2, kind: Comparable::Signed, greatest };
    let outputs = [Combine::First { column: 0 }, Combine::Count { column: 1 }, extreme(false), extreme(true)];
    let groups =
        || Groups::new(vec![ascending(0, oid::TEXT)], outputs.iter().map(|how| (how.clone(), false)).collect());
    assert!(groups().finish(&[]).unwrap().is_empty());

    let mut groups = groups();
    groups.add(&row(&[None, int(4), None, None])).unwrap();
    let size = groups.size();
    groups.add(&row(&[None, int(5), None, None])).unwrap();
    assert_eq!(groups.size(), size);
    for n in [9, -3, 10] {
        groups.add(&row(&[text("a"), int(4), int(n), text(&n.to_string())])).unwrap();
    }
    assert!(groups.size() > size);
    let rows = groups.finish(&[SortKey { descending: true, ..ascending(1, oid::INT8) }]).unwrap();
    assert_eq!(rows, [row(&[text("a"), text("12"), text("-3"), text("10")]), row(&[None, text("9"), None, None])]);
}
