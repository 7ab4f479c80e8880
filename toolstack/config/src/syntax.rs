//! The grammar: `xl.cfg`'s `key = value` lines, and the `serviceVM` block.

use crate::{Diagnostic, Located, Source, Span, spelling};

const MAX_DEPTH: usize = 16;
const LITERALS: &str = "write the value out as a quoted string, a number or a [ list ]";

#[derive(Clone, Debug)]
pub enum Value {
    /// A quoted string, or a number as it was written: `xl` does not tell them apart.
    Text(String),
    List(Vec<Located<Value>>),
}

pub struct Assignment {
    pub key: Located<String>,
    /// `+=` and not `=`.
    pub append: bool,
    pub value: Located<Value>,
}

/// `name(arguments)` or `name [arguments]` in a `serviceVM` block.
pub struct Entry {
    pub name: String,
    pub arguments: Vec<Located<Value>>,
}

pub type Block = Located<Vec<Located<Entry>>>;

pub fn parse(source: &Source) -> Result<(Vec<Assignment>, Option<Block>), Diagnostic> {
    let mut parser = Parser { source, at: 0, in_block: false };
    let (mut assignments, mut block) = (Vec::new(), None::<Block>);
    while parser.next_statement().is_some() {
        let key = parser.key()?;
        if key.value == "serviceVM" {
            if let Some(first) = &block {
                let error = key.span.error("a second serviceVM block", "join the two blocks");
                return Err(error.against(&first.span));
            }
            block = Some(key.span.holds(parser.block(&key.span)?));
        } else {
            assignments.push(parser.assignment(key)?);
        }
    }
    Ok((assignments, block))
}

struct Parser<'a> {
    source: &'a Source,
    at: usize,
    /// A block's arguments may be bare words.
    in_block: bool,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.source.text[self.at..]
    }

    fn since(&self, start: usize) -> Span {
        self.source.span(start..self.at)
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !wanted(c)).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }

    /// Skips blanks, comments and the characters in `also`, and returns what follows.
    fn skip(&mut self, also: &str) -> Option<char> {
        loop {
            self.take_while(|c| c == ' ' || c == '\t' || also.contains(c));
            match self.rest().chars().next() {
                Some('#') => self.take_while(|c| c != '\n'),
                next => return next,
            };
        }
    }

    fn next_statement(&mut self) -> Option<char> {
        self.skip("\n;")
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    /// An error at the next character. One that merely looks right is named instead.
    fn unexpected(&self, message: &str, help: &str) -> Diagnostic {
        let next = self.rest().chars().next();
        let span = self.source.span(self.at..self.at + next.map_or(0, char::len_utf8));
        let (name, help) = match next {
            Some('\u{2018}'..='\u{201f}') => ("a curly quote", "use a straight quote, ' or \""),
            Some('\u{a0}' | '\u{202f}') => ("a no-break space", "use a plain space"),
            Some(char::REPLACEMENT_CHARACTER) => ("a byte that is not UTF-8", "save as UTF-8"),
            Some(c) if !c.is_ascii() || c.is_control() && c != '\n' => {
                ("a character with no meaning here", "remove it")
            }
            _ => return span.error(message, help),
        };
        span.error(format!("found {name} (U+{:04X})", next.map_or(0, u32::from)), help)
    }

    fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    }

    fn key(&mut self) -> Result<Located<String>, Diagnostic> {
        if !self.rest().starts_with(|c: char| c.is_ascii_alphabetic()) {
            return Err(self.unexpected("expected a setting's name", "write key = value"));
        }
        let start = self.at;
        let key = self.word().to_owned();
        Ok(self.since(start).holds(key))
    }

    fn assignment(&mut self, key: Located<String>) -> Result<Assignment, Diagnostic> {
        self.skip("");
        let append = self.eat("+=");
        if !append && !self.eat("=") {
            spelling::refuse_protection(&key).map_err(|refusal| refusal.at(&key.span))?;
            let message = format!("expected `=` after `{}`", *key);
            return Err(self.unexpected(&message, "write key = value; Python is not run"));
        }
        self.skip("");
        let value = self.value(0)?;
        match self.skip("") {
            None | Some('\n' | ';') => Ok(Assignment { key, append, value }),
            Some('*' | '+' | '-' | '/' | '%' | '.' | '(') => {
                Err(self.unexpected("Python expressions are not evaluated", LITERALS))
            }
            Some(',') => Err(self.unexpected("a list needs brackets", "write [ 'a', 'b' ]")),
            _ => Err(self.unexpected("expected the end of the line", "put one setting on a line")),
        }
    }

    fn value(&mut self, depth: usize) -> Result<Located<Value>, Diagnostic> {
        let start = self.at;
        let value = match self.rest().chars().next() {
            Some(quote @ ('"' | '\'')) => Value::Text(self.string(quote)?),
            Some('[') if depth == MAX_DEPTH => {
                let message = format!("lists are nested more than {MAX_DEPTH} deep");
                return Err(self.unexpected(&message, "flatten them"));
            }
            Some('[') => Value::List(self.list("]", depth + 1)?),
            Some('(') => return Err(self.unexpected("a tuple is no value", "use [ and ]")),
            Some(c) if c.is_ascii_digit() || c == '-' => Value::Text(self.word().into()),
            Some(c) if c.is_ascii_alphabetic() && self.in_block => Value::Text(self.word().into()),
            Some(c) if c.is_alphabetic() || c == '/' => {
                let word = self.take_while(|c| !c.is_whitespace() && !",;]#".contains(c));
                let help = match word {
                    "True" | "False" => "write 1 or 0".into(),
                    _ if word.starts_with("constraint_group") => {
                        format!("move it inside the device's string: '...,{word}'")
                    }
                    _ => format!("write \"{word}\"; variables are not expanded"),
                };
                return Err(self.since(start).error(format!("`{word}` is not quoted"), help));
            }
            _ => return Err(self.unexpected("expected a value", LITERALS)),
        };
        Ok(self.since(start).holds(value))
    }

    fn string(&mut self, quote: char) -> Result<String, Diagnostic> {
        let start = self.at;
        self.at += 1;
        let mut text = String::new();
        loop {
            text += self.take_while(|c| !['\\', '\n', '\0', '\u{fffd}', quote].contains(&c));
            let escape = self.at;
            match self.rest().chars().next() {
                Some('\\') => {
                    self.at += 1;
                    text.push(self.escape().ok_or_else(|| {
                        self.since(escape).error("unknown escape", "write \\\\ for a backslash")
                    })?);
                }
                Some(c) if c == quote => {
                    self.at += 1;
                    return Ok(text);
                }
                Some('\n') | None => {
                    let begun = self.since(start);
                    let curly = |c| ('\u{2018}'..='\u{201f}').contains(&c);
                    let Some(offset) = self.source.text[start..self.at].rfind(curly) else {
                        let help = format!("close it with {quote} on the same line");
                        return Err(begun.error("unterminated string", help));
                    };
                    self.at = start + offset;
                    return Err(self.unexpected("", ""));
                }
                Some(_) => return Err(self.unexpected("", "")),
            }
        }
    }

    fn escape(&mut self) -> Option<char> {
        let rest = self.rest();
        let code = |digits: &str, radix| {
            u8::from_str_radix(digits, radix).ok().filter(|code| (1..0x80).contains(code))
        };
        let (length, character) = match rest.chars().next()? {
            c @ ('\\' | '\'' | '"') => (1, c),
            'x' => (3, code(rest.get(1..3)?, 16)?.into()),
            '0'..='7' => {
                let length = rest.bytes().take(3).take_while(|b| (b'0'..b'8').contains(b)).count();
                (length, code(&rest[..length], 8)?.into())
            }
            c => (1, "\x07\x08\x0c\n\r\t\x0b".chars().nth("abfnrtv".find(c)?)?),
        };
        self.at += length;
        Some(character)
    }

    fn list(&mut self, close: &str, depth: usize) -> Result<Vec<Located<Value>>, Diagnostic> {
        let open = self.source.span(self.at..self.at + 1);
        let unclosed = || open.error("this list is never closed", format!("add {close}"));
        self.at += 1;
        let mut items = Vec::new();
        loop {
            self.skip("\n").ok_or_else(unclosed)?;
            if self.eat(close) {
                return Ok(items);
            }
            items.push(self.value(depth)?);
            match self.skip("\n").ok_or_else(unclosed)? {
                ',' => self.at += 1,
                _ if self.rest().starts_with(close) => {}
                '%' | '+' | '*' | '.' => {
                    return Err(self.unexpected("Python expressions are not evaluated", LITERALS));
                }
                _ => {
                    let message = format!("expected `,` or `{close}`");
                    return Err(self.unexpected(&message, "separate items, and close the list"));
                }
            }
        }
    }

    fn block(&mut self, keyword: &Span) -> Result<Vec<Located<Entry>>, Diagnostic> {
        self.skip("\n");
        if !self.eat("{") {
            return Err(self.unexpected("expected `{`", "write serviceVM { ... }"));
        }
        self.in_block = true;
        let mut entries = Vec::new();
        loop {
            self.next_statement()
                .ok_or_else(|| keyword.error("the serviceVM block is never closed", "add }"))?;
            if self.eat("}") {
                self.in_block = false;
                return Ok(entries);
            }
            let start = self.at;
            let name = self.key()?.value;
            let arguments = match self.skip("") {
                Some('(') => self.list(")", 1)?,
                Some('[') => self.list("]", 1)?,
                _ => {
                    let help = "write name(\"argument\"), or restart_policy [timer, \"10s\"]";
                    return Err(self.unexpected(&format!("`{name}` needs arguments"), help));
                }
            };
            entries.push(self.since(start).holds(Entry { name, arguments }));
        }
    }
}
