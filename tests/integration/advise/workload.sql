-- A library's day.

-- weight: 45
SELECT * FROM loans WHERE member = 1234;

-- weight: 20
SELECT count(*)
FROM loans
WHERE branch = $1 AND day = $2;

-- weight: 15
SELECT branch, count(*) FROM loans WHERE day > current_date - 7 GROUP BY branch;

-- weight: 15
SELECT * FROM loans WHERE id = $1;

-- weight: 5
SELECT count(*) FROM loans;
