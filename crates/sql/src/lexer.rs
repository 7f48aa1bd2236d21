//! Text to sqlparser's tokens, by PostgreSQL's lexical rules.
//!
//! sqlparser's own tokenizer stops at a file's first fault, knows no psql commands, reads `a>-1` as one operator and
//! `E'\xc3\xa9'` as two characters. This one goes on after a fault, and turns every form of string into a plain one.

use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use crate::error::{Refusal, Result};
use crate::escapes;

const OPERATOR_BYTES: &[u8] = b"+-*/<>=~!@#%^&|`?";

#[derive(Clone)]
pub(crate) struct Lexer<'a> {
    text: &'a str,
    offset: usize,
    location: Location,
    /// `standard_conforming_strings` is off.
    pub backslash_escapes: bool,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, location: Location::new(1, 1), backslash_escapes: false }
    }

    pub fn location(&self) -> Location {
        self.location
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let taken = &self.rest()[..bytes];
        for byte in taken.bytes() {
            match byte {
                b'\n' => self.location = Location::new(self.location.line + 1, 1),
                0x80..0xc0 => {}
                _ => self.location.column += 1,
            }
        }
        self.offset += bytes;
        taken
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        self.advance(self.rest().bytes().take_while(|&byte| wanted(byte)).count())
    }

    /// Takes the rest of the line, and returns it without its line break.
    pub fn take_line(&mut self) -> &'a str {
        let rest = self.rest();
        self.advance(rest.find('\n').map_or(rest.len(), |end| end + 1)).trim_end_matches(['\r', '\n'])
    }

    /// Moves past white space, comments, and the byte order marks that concatenated files carry.
    pub fn skip_blanks(&mut self) -> Result<()> {
        loop {
            match self.rest().as_bytes() {
                [b' ' | b'\t' | b'\n' | b'\r' | 0x0b | 0x0c, ..] => self.advance(1),
                [0xef, 0xbb, 0xbf, ..] => {
                    self.offset += 3;
                    continue;
                }
                [b'-', b'-', ..] => self.take_while(|byte| byte != b'\n' && byte != b'\r'),
                [b'/', b'*', ..] => self.block_comment()?,
                _ => return Ok(()),
            };
        }
    }

    fn block_comment(&mut self) -> Result<&'a str> {
        let bytes = self.rest().as_bytes();
        let (mut index, mut depth) = (2, 1_usize);
        while depth > 0 {
            (index, depth) = match &bytes[index..] {
                [b'/', b'*', ..] => (index + 2, depth + 1),
                [b'*', b'/', ..] => (index + 2, depth - 1),
                [] => return Err(self.unterminated(self.location, "comment")),
                _ => (index + 1, depth),
            };
        }
        Ok(self.advance(index))
    }

    fn unterminated(&mut self, at: Location, what: &str) -> Refusal {
        self.advance(self.rest().len());
        Refusal::syntax(at, format!("syntax error: the {what} that starts here is never closed"))
    }

    /// Reads the token that starts here. Short of the end of the text it always moves on, even when it fails.
    pub fn token(&mut self) -> Result<TokenWithSpan> {
        let start = self.location;
        let token = match self.rest().as_bytes() {
            [] => Token::EOF,
            [b'\'', ..] => self.string(0, self.backslash_escapes)?,
            [b'e' | b'E', b'\'', ..] => self.string(1, true)?,
            [b'n' | b'N', b'\'', ..] => self.string(1, self.backslash_escapes)?,
            [b'b' | b'B', b'\'', ..] => Token::SingleQuotedByteStringLiteral(self.quoted(1, b'\'', false)?),
            [b'x' | b'X', b'\'', ..] => Token::HexStringLiteral(self.quoted(1, b'\'', false)?),
            [b'u' | b'U', b'&', b'\'', ..] => Token::SingleQuotedString(self.unicode(b'\'')?),
            [b'u' | b'U', b'&', b'"', ..] => quoted_name(&self.unicode(b'"')?, start)?,
            [b'"', ..] => quoted_name(&self.quoted(0, b'"', false)?, start)?,
            [b'$', b'0'..=b'9', ..] => {
                Token::Placeholder([self.advance(1), self.take_while(|byte| byte.is_ascii_digit())].concat())
            }
            [b'$', ..] => self.dollar_quoted()?,
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => self.number()?,
            [byte, ..] if starts_word(*byte) => Token::make_word(self.take_while(continues_word), None),
            [byte, ..] if OPERATOR_BYTES.contains(byte) => self.operator(),
            [b':', b':', ..] => {
                self.advance(2);
                Token::DoubleColon
            }
            [byte, ..] => {
                self.advance(1);
                punctuation(*byte)
            }
        };
        if matches!(&token, Token::SingleQuotedString(text) if text.contains('\0')) {
            return Err(Refusal::syntax(start, "a string cannot hold a zero byte"));
        }
        Ok(TokenWithSpan::at(token, start, self.location))
    }

    fn string(&mut self, prefix_bytes: usize, escaped: bool) -> Result<Token> {
        let start = self.location;
        let body = self.quoted(prefix_bytes, b'\'', escaped)?;
        let text = if escaped { escapes::backslash(&body).map_err(|why| Refusal::syntax(start, why))? } else { body };
        Ok(Token::SingleQuotedString(text))
    }

    fn unicode(&mut self, quote: u8) -> Result<String> {
        let start = self.location;
        escapes::unicode(&self.quoted(2, quote, false)?).map_err(|why| Refusal::syntax(start, why))
    }

    /// Returns the text between quotes, with doubled quotes halved and backslash escapes left as they are.
    fn quoted(&mut self, prefix_bytes: usize, quote: u8, escaped: bool) -> Result<String> {
        let rest = self.rest();
        let bytes = rest.as_bytes();
        let mut body = String::new();
        let (mut from, mut index) = (prefix_bytes + 1, prefix_bytes + 1);
        loop {
            match bytes.get(index) {
                None => return Err(self.unterminated(self.location, if quote == b'"' { "name" } else { "string" })),
                Some(b'\\') if escaped => index += 2,
                Some(&byte) if byte == quote => {
                    body.push_str(&rest[from..index]);
                    if bytes.get(index + 1) == Some(&quote) {
                        (from, index) = (index + 1, index + 2);
                    } else if let Some(gap) = continuation(&rest[index + 1..]).filter(|_| quote == b'\'') {
                        (from, index) = (index + gap + 2, index + gap + 2);
                    } else {
                        self.advance(index + 1);
                        return Ok(body);
                    }
                }
                Some(_) => index += 1,
            }
        }
    }

    fn dollar_quoted(&mut self) -> Result<Token> {
        let rest = self.rest();
        let tag = rest.bytes().skip(1).take_while(|&byte| byte != b'$' && continues_word(byte)).count();
        if rest.as_bytes().get(tag + 1) != Some(&b'$') {
            self.advance(1);
            return Ok(Token::Char('$'));
        }
        let (delimiter, body) = rest.split_at(tag + 2);
        let Some(length) = body.find(delimiter) else {
            return Err(self.unterminated(self.location, "dollar-quoted string"));
        };
        self.advance(length + 2 * delimiter.len());
        Ok(Token::SingleQuotedString(body[..length].to_owned()))
    }

    fn number(&mut self) -> Result<Token> {
        let (start, rest) = (self.location, self.rest());
        let digits = |byte: u8| byte.is_ascii_digit();
        self.take_while(digits);
        if self.rest().starts_with('.') {
            self.advance(1);
            self.take_while(digits);
        }
        if let [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] = self.rest().as_bytes() {
            self.advance(2);
            self.take_while(digits);
        }
        if self.rest().bytes().next().is_some_and(starts_word) {
            return Err(Refusal::syntax(start, "syntax error: letters follow a number without a space"));
        }
        Ok(Token::Number(rest[..rest.len() - self.rest().len()].to_owned(), false))
    }

    fn operator(&mut self) -> Token {
        let rest = self.rest();
        let bytes = rest.as_bytes();
        // The bound keeps a long run of signs, which is read one sign at a time, from taking quadratic time.
        let longest = bytes.len().min(crate::limits::MAX_IDENTIFIER_BYTES);
        let ends = |&index: &usize| {
            !OPERATOR_BYTES.contains(&bytes[index]) || matches!(bytes[index..], [b'-', b'-', ..] | [b'/', b'*', ..])
        };
        let mut name = &rest[..(1..longest).find(ends).unwrap_or(longest)];
        // An operator made only of SQL's own characters cannot end in a sign: `a>-1` is `a > -1`.
        if name.bytes().all(|byte| b"+-*/<>=".contains(&byte)) {
            name = &name[..name.trim_end_matches(['+', '-']).len().max(1)];
        }
        match self.advance(name.len()) {
            "+" => Token::Plus,
            "-" => Token::Minus,
            "*" => Token::Mul,
            "/" => Token::Div,
            "%" => Token::Mod,
            "^" => Token::Caret,
            "=" => Token::Eq,
            "<" => Token::Lt,
            ">" => Token::Gt,
            "<=" => Token::LtEq,
            ">=" => Token::GtEq,
            "<>" | "!=" => Token::Neq,
            "=>" => Token::RArrow,
            "`" => Token::Char('`'),
            other => Token::CustomBinaryOperator(other.to_owned()),
        }
    }
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn continues_word(byte: u8) -> bool {
    starts_word(byte) || byte.is_ascii_digit() || byte == b'$'
}

fn quoted_name(name: &str, at: Location) -> Result<Token> {
    if name.is_empty() || name.contains('\0') {
        return Err(Refusal::syntax(at, "a quoted name cannot be empty or hold a zero byte"));
    }
    Ok(Token::make_word(name, Some('"')))
}

fn punctuation(byte: u8) -> Token {
    match byte {
        b'(' => Token::LParen,
        b')' => Token::RParen,
        b'[' => Token::LBracket,
        b']' => Token::RBracket,
        b',' => Token::Comma,
        b'.' => Token::Period,
        b':' => Token::Colon,
        b';' => Token::SemiColon,
        other => Token::Char(other.into()),
    }
}

/// Two strings with only a line break between them are one. Returns the bytes from `text` to the second's quote.
fn continuation(text: &str) -> Option<usize> {
    let mut rest = text.trim_ascii_start();
    while rest.starts_with("--") {
        rest = rest[rest.find('\n')?..].trim_ascii_start();
    }
    let gap = text.len() - rest.len();
    (rest.starts_with('\'') && text[..gap].contains('\n')).then_some(gap)
}
