//! A body in PL/pgSQL or SQL as a program, for code whose statements the proxy runs one at a time.
//!
//! Only the control flow is read. Expressions and statements stay text, which Postgres evaluates.

pub mod site;
pub mod variables;

use std::ops::Range;

use super::text::Text;

const QUERIES: &[&str] = &["select", "insert", "update", "delete", "merge", "with", "values", "table", "(", "call"];
const LEVELS: &[&str] = &["debug", "log", "info", "notice", "warning", "exception"];
const MAX_NESTING: usize = 16;

/// Why code can't be run in this way, as in "it has ...".
pub type Obstacle = String;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Block(Vec<Declaration>, Vec<Step>),
    Assign {
        target: String,
        value: String,
    },
    /// The first branch whose condition holds. ELSE has none.
    If(Vec<(Option<String>, Vec<Step>)>),
    While(Option<String>, Vec<Step>),
    Count {
        counter: String,
        bounds: [String; 2],
        body: Vec<Step>,
    },
    ForRows {
        targets: Vec<String>,
        query: String,
        body: Vec<Step>,
    },
    Exit,
    Continue,
    Return(Option<String>),
    ReturnNext(Option<String>),
    ReturnQuery(String),
    /// The last statement of a function in SQL.
    Result(String),
    /// Its rows are dropped.
    Perform(String),
    Query {
        sql: String,
        targets: Vec<String>,
        is_strict: bool,
    },
    RowCount(String),
    /// The statement in pieces, each followed by an expression but the last.
    Raise(Vec<String>, Vec<String>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Declaration {
    pub name: String,
    pub type_sql: String,
    pub value: Option<String>,
}

pub fn read_plpgsql(code: &str) -> Result<Step, Obstacle> {
    let text = Text::new(code, true);
    let mut reader = Reader { text: &text, at: 0, depth: 0 };
    let block = reader.block()?;
    if reader.at < text.len() { Err(reader.unknown()) } else { Ok(block) }
}

pub fn read_sql(code: &str, gives_rows: bool) -> Result<Step, Obstacle> {
    let text = Text::new(code, true);
    let start = text.skip(0, &["begin atomic"]);
    let (mut at, end, mut steps) = (start, text.len() - usize::from(start > 0), Vec::new());
    while at < end {
        let last = text.find(at, ";").unwrap_or(end).min(end);
        let sql = match () {
            () if text.is(at, "return") => format!("SELECT {}", text.slice(at + 1..last)),
            () if text.is_any(at, QUERIES) => text.slice(at..last).to_owned(),
            () => return Err(format!("a statement that starts with {}", text.at(at))),
        };
        at = last + 1;
        steps.push(if at >= end && gives_rows { Step::Result(sql) } else { Step::Perform(sql) });
    }
    Ok(Step::Block(Vec::new(), steps))
}

struct Reader<'a> {
    text: &'a Text<'a>,
    at: usize,
    depth: usize,
}

impl Reader<'_> {
    fn unknown(&self) -> Obstacle {
        format!("\"{}\"", self.text.slice(self.at..(self.at + 3).min(self.text.len())))
    }

    fn take(&mut self, phrase: &str) -> bool {
        self.text.after(self.at, phrase).map(|after| self.at = after).is_some()
    }

    fn expect(&mut self, phrase: &str) -> Result<(), Obstacle> {
        if self.take(phrase) { Ok(()) } else { Err(self.unknown()) }
    }

    /// The tokens up to one of the phrases, or to the end of the statement.
    fn until(&mut self, phrases: &[&str]) -> Range<usize> {
        let (text, start) = (self.text, self.at);
        let ends = |&at: &usize| text.is(at, ";") || text.after_any(at, phrases).is_some() && !text.follows(at, &["."]);
        self.at = text.level(start).find(ends).unwrap_or(text.len());
        start..self.at
    }

    fn expression(&mut self, phrases: &[&str]) -> Option<String> {
        Some(self.until(phrases)).filter(|tokens| !tokens.is_empty()).map(|tokens| self.text.slice(tokens).to_owned())
    }

    fn required(&mut self, phrases: &[&str]) -> Result<String, Obstacle> {
        self.expression(phrases).ok_or_else(|| self.unknown())
    }

    fn variable(&mut self) -> Result<String, Obstacle> {
        let name = self.text.name(self.at).filter(|_| !self.text.is_any(self.at + 1, &[".", "["]));
        let name = name.ok_or_else(|| self.unknown())?;
        self.at += 1;
        Ok(name)
    }

    fn targets(&mut self) -> Result<Vec<String>, Obstacle> {
        let mut targets = vec![self.variable()?];
        while self.take(",") {
            targets.push(self.variable()?);
        }
        Ok(targets)
    }

    fn block(&mut self) -> Result<Step, Obstacle> {
        let mut declarations = Vec::new();
        while !self.take("begin") {
            if self.take("declare") {
                continue;
            }
            let name = self.variable()?;
            self.take("constant");
            let type_sql = self.required(&[":=", "=", "default", "not", "collate", "cursor", "alias"])?;
            let has_value = [":=", "=", "default"].into_iter().any(|sign| self.take(sign));
            let value = if has_value { self.expression(&[]) } else { None };
            declarations.push(Declaration { name, type_sql, value });
            self.expect(";")?;
        }
        let steps = self.steps()?;
        if self.text.is(self.at, "exception") {
            return Err("an exception handler".to_owned());
        }
        self.expect("end").map(|()| Step::Block(declarations, steps))
    }

    fn steps(&mut self) -> Result<Vec<Step>, Obstacle> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(format!("blocks that are over {MAX_NESTING} deep"));
        }
        let mut steps = Vec::new();
        while !self.text.is_any(self.at, &["end", "else", "elsif", "elseif", "exception"]) {
            if !self.take("null") {
                steps.push(self.step()?);
            }
            self.expect(";")?;
        }
        self.depth -= 1;
        Ok(steps)
    }

    fn loop_body(&mut self) -> Result<Vec<Step>, Obstacle> {
        self.expect("loop")?;
        let body = self.steps()?;
        self.expect("end loop").map(|()| body)
    }

    fn query(&mut self, ends: &[&str]) -> Result<String, Obstacle> {
        if self.text.is_any(self.at, QUERIES) { self.required(ends) } else { Err(self.unknown()) }
    }

    fn step(&mut self) -> Result<Step, Obstacle> {
        let text = self.text;
        if text.is_any(self.at + 1, &[":=", "="]) {
            let target = self.variable()?;
            self.at += 1;
            return Ok(Step::Assign { target, value: self.required(&[])? });
        }
        Ok(match () {
            () if text.is_any(self.at, &["declare", "begin"]) => self.block()?,
            () if text.is(self.at, "loop") => Step::While(None, self.loop_body()?),
            () if text.is_any(self.at, QUERIES) => self.statement()?,
            () if text.is_any(self.at, &["exit", "continue"]) => {
                let leave = if text.is(self.at, "exit") { Step::Exit } else { Step::Continue };
                self.at += 1;
                if self.take("when") { Step::If(vec![(Some(self.required(&[])?), vec![leave])]) } else { leave }
            }
            () if self.take("if") => self.branches()?,
            () if self.take("while") => Step::While(Some(self.required(&["loop"])?), self.loop_body()?),
            () if self.take("for") => self.for_loop()?,
            () if self.take("perform") => Step::Perform(format!("SELECT {}", self.required(&[])?)),
            () if self.take("return query") => Step::ReturnQuery(self.query(&[])?),
            () if self.take("return next") => Step::ReturnNext(self.expression(&[])),
            () if self.take("return") => Step::Return(self.expression(&[])),
            () if self.take("raise") => self.raise()?,
            () if self.take("get diagnostics") => {
                let target = self.variable()?;
                self.at += 1;
                self.expect("row_count").map(|()| Step::RowCount(target))?
            }
            () => return Err(self.unknown()),
        })
    }

    fn branches(&mut self) -> Result<Step, Obstacle> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.take("elsif") || self.take("elseif") {
            let condition = self.required(&["then"])?;
            self.expect("then")?;
            branches.push((Some(condition), self.steps()?));
        }
        if self.take("else") {
            branches.push((None, self.steps()?));
        }
        self.expect("end if").map(|()| Step::If(branches))
    }

    fn for_loop(&mut self) -> Result<Step, Obstacle> {
        let mut targets = self.targets()?;
        self.expect("in")?;
        let start = self.at;
        let (first, is_reversed) = (self.until(&["loop", ".."]), self.text.is(start, "reverse"));
        if is_reversed || !self.take("..") {
            self.at = start;
            return Ok(Step::ForRows { targets, query: self.query(&["loop"])?, body: self.loop_body()? });
        }
        let bounds = [self.text.slice(first).to_owned(), self.required(&["loop", "by"])?];
        Ok(Step::Count { counter: targets.remove(0), bounds, body: self.loop_body()? })
    }

    /// One of SQL's, from which the INTO clause is taken out.
    fn statement(&mut self) -> Result<Step, Obstacle> {
        let (text, tokens) = (self.text, self.until(&[]));
        let is_into = |&at: &usize| text.is(at, "into") && !text.follows(at, &["insert", "merge"]);
        let Some(into) = text.level(tokens.start).take_while(|at| tokens.contains(at)).find(is_into) else {
            return Ok(Step::Query { sql: text.slice(tokens).to_owned(), targets: Vec::new(), is_strict: false });
        };
        self.at = into + 1;
        let (is_strict, targets) = (self.take("strict"), self.targets()?);
        let sql = format!("{} {}", text.slice(tokens.start..into), text.slice(self.until(&[])));
        Ok(Step::Query { sql, targets, is_strict })
    }

    fn raise(&mut self) -> Result<Step, Obstacle> {
        let (text, start) = (self.text, self.at - 1);
        self.at = text.skip(self.at, LEVELS);
        let (mut pieces, mut values, mut piece, mut has_options) = (Vec::new(), Vec::new(), start, false);
        self.until(&[",", "using"]);
        while !text.is_any(self.at, &[";", ""]) {
            has_options |= text.is(self.at, "using");
            // An option has a name and a sign.
            self.at += if has_options { 3 } else { 1 };
            pieces.push(text.slice(piece..self.at).to_owned());
            values.push(self.required(&[",", "using"])?);
            piece = self.at;
        }
        pieces.push(text.slice(piece..self.at).to_owned());
        Ok(Step::Raise(pieces, values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn into_is_taken_out_wherever_it_stands() {
        let code = "DECLARE n int := 1; BEGIN SELECT a INTO STRICT n, m FROM t; INSERT INTO t VALUES (1) RETURNING a INTO n; END;";
        let Ok(Step::Block(declarations, steps)) = read_plpgsql(code) else { panic!("no block") };
        assert_eq!(declarations, [Declaration { name: "n".into(), type_sql: "int".into(), value: Some("1".into()) }]);
        let targets = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let first = Step::Query { sql: "SELECT a FROM t".into(), targets: targets(&["n", "m"]), is_strict: true };
        let sql = "INSERT INTO t VALUES (1) RETURNING a ".into();
        assert_eq!(steps, [first, Step::Query { sql, targets: targets(&["n"]), is_strict: false }]);
    }

    #[test]
    fn what_is_unknown_or_cut_short_is_an_obstacle() {
        for code in [
            "BEGIN EXECUTE 'x'; END",
            "BEGIN r.a := 1; END",
            "DECLARE n int NOT NULL := 1; BEGIN END",
            "BEGIN RAISE USING",
            "BEGIN IF",
            "",
        ] {
            assert!(read_plpgsql(code).is_err(), "{code}");
        }
    }
}
