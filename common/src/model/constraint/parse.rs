//! Reads an expression. `!` binds tightest, then comparisons, then `&&`, then `||`.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::{Compiled, Expression, Key, Literal, Ranking, number};
use crate::text::scanner::Scanner;
use crate::text::{ParseError, quoted};

const MAX_BYTES: usize = 4096;
const MAX_DEPTH: usize = 32;

struct Parser<'a> {
    scanner: Scanner<'a>,
    keys: Vec<Key>,
}

pub(super) fn constraint(text: &str) -> Result<Compiled<Expression>, ParseError> {
    // An empty one is how an ask takes a constraint away.
    compile(text, |parser| {
        if text.trim().is_empty() { Ok(Expression::All(Vec::new())) } else { parser.any(0) }
    })
}

pub(super) fn preference(text: &str) -> Result<Compiled<Ranking>, ParseError> {
    compile(text, |parser| {
        let mut ahead = parser.scanner;
        let sign = match (ahead.word(is_in_key), ahead.eat("(")) {
            ("max", true) => 1.0,
            ("min", true) => -1.0,
            (name, true) if !name.is_empty() => {
                let cause = format!("{} is not a function; use max or min", quoted(name));
                return Err(parser.scanner.error(cause));
            }
            _ => return parser.any(0).map(Ranking::Condition),
        };
        parser.scanner = ahead;
        parser.key()?;
        parser.scanner.expect(")").map(|()| Ranking::Number(sign))
    })
}

fn compile<T>(
    text: &str,
    read: impl FnOnce(&mut Parser<'_>) -> Result<T, ParseError>,
) -> Result<Compiled<T>, ParseError> {
    // Most have one key, and a call may have thousands of them.
    let mut parser =
        Parser { scanner: Scanner::new(text, MAX_BYTES)?, keys: Vec::with_capacity(1) };
    let root = read(&mut parser)?;
    match parser.scanner.rest() {
        "" => Ok(Compiled { source: text.trim().to_owned(), keys: parser.keys, root }),
        rest if rest.starts_with('=') => Err(parser.scanner.error("write `==` to compare")),
        _ => {
            Err(parser.scanner.expected("`&&`, `||` or the end (a value with spaces needs quotes)"))
        }
    }
}

fn is_in_key(character: char) -> bool {
    character.is_ascii_alphanumeric() || "/._-".contains(character)
}

impl Parser<'_> {
    fn any(&mut self, depth: usize) -> Result<Expression, ParseError> {
        self.joined("||", Expression::Any, |parser| {
            parser.joined("&&", Expression::All, |parser| parser.term(depth))
        })
    }

    fn joined(
        &mut self,
        joint: &str,
        join: fn(Vec<Expression>) -> Expression,
        part: impl Fn(&mut Self) -> Result<Expression, ParseError>,
    ) -> Result<Expression, ParseError> {
        let mut parts = vec![part(self)?];
        while self.scanner.eat(joint) {
            parts.push(part(self)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
    }

    fn term(&mut self, depth: usize) -> Result<Expression, ParseError> {
        if depth > MAX_DEPTH {
            let cause = format!("the limit is {MAX_DEPTH} levels of `(` and `!`");
            return Err(self.scanner.error(cause));
        }
        if self.scanner.eat("!") {
            return Ok(Expression::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.scanner.eat("(") {
            let inner = self.any(depth + 1)?;
            return self.scanner.expect(")").map(|()| inner);
        }
        let key = self.key()?;
        for (sign, orders) in
            [("<=", [Less, Equal]), (">=", [Greater, Equal]), ("<", [Less; 2]), (">", [Greater; 2])]
        {
            if self.scanner.eat(sign) {
                let start = self.scanner;
                let bound = number(&self.literal()?.text)
                    .ok_or_else(|| start.expected(&format!("a number after `{sign}` (only memory takes a unit; cpu.frequency is in GHz)")))?;
                return Ok(Expression::Compare(key, orders, bound));
            }
        }
        let not = |inner| Expression::Not(Box::new(inner));
        Ok(match () {
            () if self.scanner.eat("==") => Expression::In(key, vec![self.literal()?]),
            () if self.scanner.eat("!=") => not(Expression::In(key, vec![self.literal()?])),
            () if self.keywords(&["in"]) => Expression::In(key, self.list()?),
            () if self.keywords(&["not", "in"]) => not(Expression::In(key, self.list()?)),
            () => Expression::Is(key),
        })
    }

    fn keywords(&mut self, words: &[&str]) -> bool {
        let mut ahead = self.scanner;
        let is_next = words.iter().all(|word| ahead.word(is_in_key) == *word);
        if is_next {
            self.scanner = ahead;
        }
        is_next
    }

    fn key(&mut self) -> Result<usize, ParseError> {
        let start = self.scanner;
        let name = Some(self.scanner.word(is_in_key))
            .filter(|name| !name.is_empty())
            .ok_or_else(|| start.expected("a label's key"))?;
        let of_resource = name
            .split_once('.')
            .and_then(|(resource, key)| resource.parse().ok().zip(key.parse().ok()));
        let key = Key { whole: name.parse().map_err(|error| start.error(error))?, of_resource };
        Ok(self.keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        }))
    }

    fn literal(&mut self) -> Result<Literal, ParseError> {
        if let Some(text) = self.scanner.string()? {
            return Ok(Literal { text, number: None, truth: None });
        }
        match self.scanner.word(|c| c.is_alphanumeric() || "/._-:+@".contains(c)) {
            "" => Err(self.scanner.expected("a value")),
            text => Ok(Literal {
                text: text.to_owned(),
                number: number(text),
                truth: text.to_ascii_lowercase().parse().ok(),
            }),
        }
    }

    fn list(&mut self) -> Result<Vec<Literal>, ParseError> {
        self.scanner.expect("[")?;
        let mut literals = Vec::new();
        while !self.scanner.eat("]") {
            literals.push(self.literal()?);
            if !self.scanner.eat(",") && !self.scanner.rest().starts_with(']') {
                return Err(self.scanner.expected("`,` or `]`"));
            }
        }
        Ok(literals)
    }
}
