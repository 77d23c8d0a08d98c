//! Which of a statement's literals could be parameters, with no change to what it means.
//!
//! A parameter can be declared to have just an integer's type, whatever DDL does to the tables. A string takes its type
//! from its use, as a parameter with no declared type does.

use super::lex::Kind;
use super::text::Text;

const COMPARISONS: &[&str] = &["=", "<", ">", "<=", ">=", "<>", "!=", "between", "and", "+", "-"];
/// Before some of these a string is used twice, and may have another type each time. A parameter has only one.
const BINDS_TIGHTER: &[&str] =
    &["::", "[", "(", "collate", "at", "between", "in", "is", "isnull", "notnull", "not", "like", "ilike", "similar"];
/// In these no expression has to match another, as one in a select list must match one in GROUP BY.
const OPEN_CLAUSES: &[&str] = &["with", "from", "join", "using", "where", "on", "set", "values", "limit", "offset"];
const CLOSED_CLAUSES: &[&str] = &["select", "group", "having", "window", "order", "fetch", "returning", "conflict"];

/// The part of a statement in one pair of parentheses.
#[derive(Clone, Copy)]
struct Level<'a> {
    clause: &'a str,
    is_inside_closed: bool,
    /// It is a row of VALUES, or follows IN.
    is_list: bool,
}

/// For each literal. `holds_any_integer` is asked about a column that is set: Postgres rejects a literal that doesn't
/// fit as it plans, but a parameter only if it finds a row.
pub fn liftable(text: &Text<'_>, holds_any_integer: impl Fn(&str) -> bool) -> Vec<bool> {
    let (mut outer, mut found) = (Vec::new(), Vec::new());
    let mut level = Level { clause: "with", is_inside_closed: false, is_list: false };
    for at in 0..text.len() {
        let is_closed = level.is_inside_closed || CLOSED_CLAUSES.contains(&level.clause);
        if text.is(at, "(") {
            let is_list = text.follows(at, &["in"]) || level.clause == "values" && !level.is_list;
            let clause = if is_list { "list" } else { level.clause };
            outer.push(std::mem::replace(&mut level, Level { clause, is_inside_closed: is_closed, is_list }));
        } else if text.is(at, ")") {
            level = outer.pop().unwrap_or(level);
        } else if let Some(clause) = OPEN_CLAUSES.iter().chain(CLOSED_CLAUSES).find(|own| text.is(at, own))
            && !text.follows(at, &[".", "as", "distinct"])
            // The WHERE of a conflict target must match an index's.
            && (level.clause != "conflict" || *clause == "set")
        {
            level = Level { clause, is_list: false, ..level };
        } else if text.tokens[at].is_literal() {
            let is_item = level.is_list && text.follows(at, &["(", ","]) && text.is_any(at + 1, &[")", ","]);
            let is_operand = match level.clause {
                "limit" | "offset" => text.follows(at, &["limit", "offset"]) && !text.is_any(at + 1, &["row", "rows"]),
                "set" if text.follows(at, &["="]) => {
                    text.name(at.max(2) - 2).is_some_and(|own| holds_any_integer(&own))
                }
                // It may be a type's modifier.
                _ if text.follows(at, &["+", "-"]) && text.follows(at - 1, &["(", ","]) => false,
                _ => text.follows(at, COMPARISONS),
            };
            let stands_alone =
                text.kind(at + 1) != Some(Kind::Operator) && !text.is(at + 1, "::") || text.is_any(at + 1, &["+", "-"]);
            let is_plain = match text.kind(at) {
                Some(Kind::Number) => stands_alone,
                _ => {
                    let next = text.skip(at + 1, &[":: uuid", ":: text"]);
                    let is_followed = text.kind(next) == Some(Kind::Operator) || text.is_any(next, BINDS_TIGHTER);
                    text.at(at).starts_with('\'') && !is_followed && !text.follows(at, &["+", "-", "limit", "offset"])
                }
            };
            found.push(is_plain && !is_closed && (is_item || is_operand));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_are_lifted_where_they_are_plain_operands() {
        // Each 1 and '1' may be lifted, and no other literal.
        for sql in [
            "SELECT 2, a + 2 FROM t JOIN u ON a = 1 WHERE b IN (1, 1) AND c BETWEEN 1 AND 1 + 1 AND d = '1' ORDER BY 2 LIMIT 1",
            "SELECT 'x' FROM t WHERE a IN ('1', '1') AND a = '1'::uuid AND b LIKE 'x' AND c > date 'x' AND d = 'x' || e AND f = 'x'::char(2) AND g = E'x'",
            "SELECT FROM t WHERE a BETWEEN '1' AND '1' AND 'x' BETWEEN b AND c AND 'x' IS NULL AND 'x' NOT IN (b, c)",
            "SELECT a + 2, count(*) FILTER (WHERE b = 2), (SELECT 2 WHERE c = 2) FROM t WHERE c = 1 GROUP BY a + 2 HAVING d > 2",
            "SELECT DISTINCT ON (a + 2) b IS DISTINCT FROM c + 2 FROM t WHERE a = 2::int2 AND b = 2 / 0 AND c::numeric(2, -2) > 1",
            "INSERT INTO t VALUES (1, f(2), '1'), (1, 2::int2, 1) ON CONFLICT (a) WHERE b = 2 DO UPDATE SET b = b + 1 RETURNING a + 2",
            "UPDATE t SET wide = 1, narrow = 2 WHERE a IN (SELECT 2 FROM u WHERE b = 1 GROUP BY 2, 2) AND b = -1",
        ] {
            let text = Text::new(sql, true);
            let literals = (0..text.len()).filter(|&at| text.tokens[at].is_literal());
            assert_eq!(
                liftable(&text, |name| name == "wide"),
                Vec::from_iter(literals.map(|at| text.is_any(at, &["1", "'1'"]))),
                "{sql}"
            );
        }
    }
}
