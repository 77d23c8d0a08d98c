//! Cuts code in SQL or PL/pgSQL into the statements that it runs and the assignments that it makes.

use std::ops::Range;

use crate::sql::lex::Kind;
use crate::sql::text::Text;

const QUERIES: &[&str] = &["select", "perform", "insert", "update", "delete", "with", "merge", "values", "table", "("];
const LEVELS: &[&str] = &["debug", "log", "info", "notice", "warning", "exception"];

#[derive(Default)]
pub(super) struct Body {
    /// Every token that can name a table or call a function is in one of these.
    pub statements: Vec<Statement>,
    pub assignments: Vec<Assignment>,
    /// Each variable, and the text of its type.
    pub types: Vec<(String, String)>,
    /// Other names for variables, each with the variable.
    aliases: Vec<(String, Vec<String>)>,
}

/// An expression is given as a SELECT, and a statement of an unknown kind as it stands.
pub(super) struct Statement {
    pub sql: String,
    pub is_query: bool,
}

pub(super) struct Assignment {
    /// A variable, and perhaps its field.
    pub target: Vec<String>,
    /// Absent unless it is an expression.
    pub value: Option<String>,
}

/// Gives `None` where names may not mean what they seem to.
pub(super) fn read(code: &str) -> Option<Body> {
    let text = Text::new(code, true);
    let mut reader = Reader { text: &text, body: Body::default(), declaring: false };
    let mut at = 0;
    while at < text.len() {
        at = reader.statement(at).max(at + 1);
    }
    let mut body = reader.body;
    // What is assigned to an alias is assigned to its variable.
    for (alias, original) in body.aliases.iter().rev() {
        let mut through = Vec::new();
        for Assignment { target, value } in body.assignments.iter().filter(|own| own.target.contains(alias)).skip(1) {
            let fields = target.iter().skip_while(|own| *own != alias).skip(1);
            through.push(Assignment { target: original.iter().chain(fields).cloned().collect(), value: value.clone() });
        }
        body.assignments.append(&mut through);
    }
    let is_redeclared = |(alias, _): &(String, _)| {
        body.aliases.iter().filter(|own| own.0 == *alias).count() > 1 || body.types.iter().any(|own| own.0 == *alias)
    };
    let sets_path = |at| {
        text.follows(at, &["set", "reset", "local", "session"])
            && (text.name(at).is_some_and(|own| own == "search_path") || text.is(at, "schema"))
            || text
                .after(at, "set_config (")
                .is_some_and(|name| text.string(name).is_none_or(|own| own.eq_ignore_ascii_case("search_path")))
    };
    let is_plain =
        !text.mentions("use_variable") && !(0..text.len()).any(sets_path) && !body.aliases.iter().any(is_redeclared);
    is_plain.then_some(body)
}

struct Reader<'a> {
    text: &'a Text<'a>,
    body: Body,
    declaring: bool,
}

impl Reader<'_> {
    /// Reads a statement, or the part of one before those inside it, and gives the position after that.
    fn statement(&mut self, at: usize) -> usize {
        let text = self.text;
        let end = self.until(at, &[]);
        if !self.declaring && self.assignment(at..end) {
            return end;
        }
        match text.at(at).to_ascii_lowercase().as_str() {
            "#" | "<<" => return at + 3,
            word @ ("declare" | "begin") => {
                self.declaring = word == "declare";
                return text.skip(at + 1, &["atomic"]);
            }
            ";" | "else" | "loop" | "exception" => return at + 1,
            _ if self.declaring => self.declaration(at..end),
            "if" | "elsif" | "elseif" | "when" => return self.head(at + 1, "then") + 1,
            "while" => return self.head(at + 1, "loop"),
            "case" => return self.head(at + 1, "when"),
            "for" | "foreach" => {
                let rows = self.until(at, &["in"]);
                self.overwrite(at + 1..rows);
                return self.head(text.skip(rows + 1, &["reverse", "array"]), "loop");
            }
            "return" => self.evaluate(text.skip(at + 1, &["query", "next"])..end),
            "assert" => self.evaluate(at + 1..end),
            "exit" | "continue" => self.evaluate(self.until(at, &["when"]) + 1..end),
            "open" if self.until(at, &["for"]) < end => self.evaluate(self.until(at, &["for"]) + 1..end),
            "raise" => {
                let options = self.until(at, &["using"]);
                self.evaluate(text.skip(at + 1, LEVELS)..options);
                self.evaluate(options + 1..end);
            }
            "end" => {}
            _ if text.is_any(at, QUERIES) => self.evaluate(at..end),
            word => {
                self.overwrite(at + 1..end);
                match word {
                    "call" => self.evaluate(at + 1..end),
                    _ => self.body.statements.push(Statement { sql: text.slice(at..end).to_owned(), is_query: false }),
                }
            }
        }
        end
    }

    /// Where one of the words next stands, or else the end of the statement.
    fn until(&self, from: usize, words: &[&str]) -> usize {
        let text = self.text;
        let ends = |&at: &usize| text.is(at, ";") || (text.is_any(at, words) && !text.follows(at, &["."]));
        text.level(from).find(ends).unwrap_or(text.len())
    }

    fn head(&mut self, from: usize, last_word: &str) -> usize {
        let end = self.until(from, &[last_word]);
        self.evaluate(from..end);
        end
    }

    fn variable(&self, at: usize) -> Option<String> {
        let text = self.text;
        text.name(at).or_else(|| (text.kind(at) == Some(Kind::Parameter)).then(|| text.at(at).to_owned()))
    }

    /// The variable or field that is named here, and the position after it.
    fn target(&self, at: usize) -> Option<(Vec<String>, usize)> {
        self.text.qualified_name(at).or_else(|| Some((vec![self.variable(at)?], at + 1)))
    }

    fn assignment(&mut self, tokens: Range<usize>) -> bool {
        let text = self.text;
        let Some((target, after)) = self.target(tokens.start) else { return false };
        if text.is_any(after, &[":=", "="]) {
            self.assign(target, after + 1..tokens.end);
        } else if text.is(after, "[") {
            let sign = self.until(after, &[":=", "="]);
            self.body.assignments.push(Assignment { target, value: None });
            self.evaluate(tokens.start..sign);
            self.evaluate(sign + 1..tokens.end);
        }
        text.is_any(after, &[":=", "=", "["])
    }

    fn assign(&mut self, target: Vec<String>, value: Range<usize>) {
        self.body.assignments.push(Assignment { target, value: Some(self.text.slice(value.clone()).to_owned()) });
        self.evaluate(value);
    }

    /// Takes every name here to get a value that can't be followed.
    fn overwrite(&mut self, tokens: Range<usize>) {
        let mut at = tokens.start;
        while at < tokens.end {
            let target = self.target(at);
            at = target.as_ref().map_or(at + 1, |(_, after)| *after);
            self.body.assignments.extend(target.map(|(target, _)| Assignment { target, value: None }));
        }
    }

    fn declaration(&mut self, tokens: Range<usize>) {
        let (text, at) = (self.text, tokens.start);
        let name: Vec<String> = text.name(at).into_iter().collect();
        if let Some(original) = text.after(at + 1, "alias for") {
            self.body.aliases.extend(text.name(at).zip(self.target(original).map(|(own, _)| own)));
            self.assign(name, original..tokens.end);
        } else if self.until(at + 1, &["cursor"]) < tokens.end {
            let query = self.until(at + 1, &["for", "is"]);
            self.overwrite(at..query);
            self.evaluate(query + 1..tokens.end);
        } else {
            let sign = self.until(at + 1, &[":=", "=", "default"]);
            let own_type = text.slice(text.skip(at + 1, &["constant"])..self.until(at + 1, &["not"]).min(sign));
            self.body.types.extend(name.first().map(|name| (name.clone(), own_type.to_owned())));
            if sign < tokens.end {
                self.assign(name, sign + 1..tokens.end);
            }
        }
    }

    /// A query or an expression, without PL/pgSQL's PERFORM and INTO.
    fn evaluate(&mut self, tokens: Range<usize>) {
        let text = self.text;
        if tokens.is_empty() {
            return;
        }
        let own_level = text.level(tokens.start).take_while(|&at| at < tokens.end);
        let into = own_level.filter(|&at| text.is(at, "into") && !text.follows(at, &["insert", "merge"])).last();
        let mut rest = tokens.end;
        if let Some(into) = into {
            let targets = text.skip(into + 1, &["strict"]);
            rest = targets + 1;
            while text.is_any(rest, &[",", "."]) {
                rest += 2;
            }
            self.overwrite(targets..rest);
        }
        let is_query = text.is_any(tokens.start, QUERIES) && !text.is(tokens.start, "(");
        let is_set =
            text.is(tokens.start, "(") && text.is_any(text.step(tokens.start), &["union", "intersect", "except"]);
        let start = text.skip(tokens.start, &["perform"]);
        let verb = if (is_query || is_set) && start == tokens.start { "" } else { "SELECT " };
        let sql = format!("{verb}{} {}", text.slice(start..into.unwrap_or(tokens.end)), text.slice(rest..tokens.end));
        self.body.statements.push(Statement { sql, is_query });
    }
}
