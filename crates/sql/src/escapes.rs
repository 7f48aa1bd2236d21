//! The escapes of `E'...'` and `U&'...'` strings.

const BAD_UNICODE: &str = "invalid Unicode escape in a string";

/// Decodes C-style escapes. Octal and hexadecimal ones give bytes, which together must be UTF-8.
pub(crate) fn backslash(mut text: &str) -> Result<String, &'static str> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some((plain, rest)) = text.split_once('\\') {
        bytes.extend(plain.bytes());
        text = rest;
        match rest.as_bytes() {
            [b'u' | b'U', ..] => {
                let character = code_point(&mut text, |text| match text.split_at_checked(1)? {
                    ("u", digits) => Some((digits, 4)),
                    ("U", digits) => Some((digits, 8)),
                    _ => None,
                })?;
                bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
            }
            [b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                text = &text[1..];
                bytes.push(byte(&mut text, 16, 2));
            }
            [b'0'..=b'7', ..] => bytes.push(byte(&mut text, 8, 3)),
            [letter, ..] if letter.is_ascii() => {
                bytes.push(
                    b"bfnrt".iter().position(|known| known == letter).map_or(*letter, |at| b"\x08\x0c\n\r\t"[at]),
                );
                text = &text[1..];
            }
            _ => {}
        }
    }
    bytes.extend(text.bytes());
    String::from_utf8(bytes).map_err(|_| "the escapes in this string do not form valid UTF-8")
}

/// Decodes `\XXXX` and `\+XXXXXX`.
pub(crate) fn unicode(mut text: &str) -> Result<String, &'static str> {
    let mut decoded = String::with_capacity(text.len());
    while let Some((plain, rest)) = text.split_once('\\') {
        decoded.push_str(plain);
        text = rest;
        if let Some(rest) = text.strip_prefix('\\') {
            decoded.push('\\');
            text = rest;
        } else {
            decoded
                .push(code_point(&mut text, |text| Some(text.strip_prefix('+').map_or((text, 4), |rest| (rest, 6))))?);
        }
    }
    Ok(decoded + text)
}

fn byte(text: &mut &str, radix: u32, most_digits: usize) -> u8 {
    let digits = text.chars().take(most_digits).map_while(|digit| digit.to_digit(radix));
    let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
    *text = &text[count..];
    value as u8
}

/// Reads one escape, or two that form a surrogate pair. `form` finds an escape's digits and says how many it has.
fn code_point(text: &mut &str, form: fn(&str) -> Option<(&str, usize)>) -> Result<char, &'static str> {
    let number = |text| {
        let (digits, count) = form(text)?;
        let (digits, rest) = digits.split_at_checked(count)?;
        Some((digits.chars().try_fold(0, |value, digit| Some(value << 4 | digit.to_digit(16)?))?, rest))
    };
    let (mut value, mut rest) = number(text).ok_or(BAD_UNICODE)?;
    if let 0xd800..0xdc00 = value {
        let Some((low @ 0xdc00..0xe000, after)) = rest.strip_prefix('\\').and_then(number) else {
            return Err(BAD_UNICODE);
        };
        (value, rest) = (0x10000 + ((value - 0xd800) << 10) + (low - 0xdc00), after);
    }
    *text = rest;
    char::from_u32(value).ok_or(BAD_UNICODE)
}
